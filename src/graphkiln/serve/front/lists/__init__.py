"""Long lists of numbers in JSON, read without making a Python object of each number.

numbers  finds them in a text, cuts them into pieces, and checks that they are not ragged
piece    reads one piece with simdjson
reader   shares the pieces between this process and a second, since simdjson holds the interpreter's lock
second   that process
"""
