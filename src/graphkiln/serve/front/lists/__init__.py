"""Long lists of numbers in JSON, read without making a Python object of each number.

numbers  finds them in a text, cuts them into pieces, and checks that they are not ragged
piece    reads one piece with simdjson
reader   a second process that takes half of the pieces, since simdjson holds the interpreter's lock
"""
