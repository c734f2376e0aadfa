"""Fused recurrent networks, cross-entropy and CTC decoding."""

import itertools

import numpy as np
import tensorflow as tf

from tests.ops.table import case, floats, ints

raw = tf.raw_ops
STEPS, BATCH, WIDTH, UNITS = 4, 3, 5, 8
X, STATE = floats(STEPS, BATCH, WIDTH), floats(BATCH, UNITS)
FREE = [[None, None, WIDTH], [None, UNITS], [None, UNITS]]
LSTM = {"w": floats(WIDTH + UNITS, 4 * UNITS) / 2, "b": floats(4 * UNITS)}
LSTM |= {name: floats(UNITS, seed=seed) for seed, name in enumerate(["wci", "wcf", "wco"])}
GRU = {"w_ru": floats(WIDTH + UNITS, 2 * UNITS), "w_c": floats(WIDTH + UNITS, UNITS)}
GRU |= {"b_ru": floats(2 * UNITS), "b_c": floats(UNITS)}

case(
    "block-cells",
    lambda x, c, h: [
        raw.LSTMBlockCell(x=x[0], cs_prev=c, h_prev=h, **LSTM),
        raw.LSTMBlockCell(x=x[0], cs_prev=c, h_prev=h, forget_bias=0.3, cell_clip=0.5, use_peephole=True, **LSTM),
        raw.GRUBlockCell(x=x[0], h_prev=h, **GRU),
    ],
    *(X, STATE, STATE[::-1]),
    free=FREE,
)
case(
    "block-lstm",
    lambda x, c, h, steps: [
        raw.BlockLSTM(seq_len_max=STEPS, x=x, cs_prev=c, h_prev=h, cell_clip=0.8, use_peephole=True, **LSTM),
        # Past the last step, TensorFlow sets only the cell and the hidden state.
        raw.BlockLSTMV2(seq_len_max=steps, x=x, cs_prev=c, h_prev=h, **LSTM)[1::5],
        raw.BlockLSTM(seq_len_max=steps * 0, x=x, cs_prev=c, h_prev=h, **LSTM)[1::5],
    ],
    *(X, STATE, STATE[::-1], np.int64(2)),
    free=[*FREE, []],
)

GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}


def canonical(mode, layers, ways):
    """For each layer and direction, the matrices and the biases: every gate's for the input, then for the state."""
    seeds = itertools.count()
    return [
        (
            [floats(UNITS, width, seed=next(seeds)) / 4 for width in (inputs, UNITS) for _ in range(GATES[mode])],
            [floats(UNITS, seed=next(seeds)) / 2 for _ in range(2 * GATES[mode])],
        )
        for inputs in [WIDTH] * ways + [ways * UNITS] * ways * (layers - 1)
    ]


def by_the_manual(x, hidden, cell, lengths, mode, layers, ways):
    """cuDNN's equations, step by step. TensorFlow has no CPU kernel to compare with."""
    parameters, finals, count = canonical(mode, layers, ways), [], GATES[mode]
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            index, rows = layer * ways + way, {}
            h, c = hidden[index], cell[index]
            for time in range(STEPS)[:: -1 if way else 1]:
                sources = [x[time]] * count + [h] * count
                terms = [each @ w.T + b for each, w, b in zip(sources, *parameters[index], strict=True)]
                sums = [a + b for a, b in zip(terms[:count], terms[count:], strict=True)]
                new_c = c
                if mode == "lstm":
                    new_c = tf.sigmoid(sums[1]) * c + tf.sigmoid(sums[0]) * tf.tanh(sums[2])
                    new_h = tf.sigmoid(sums[3]) * tf.tanh(new_c)
                elif mode == "gru":
                    update = tf.sigmoid(sums[1])
                    new_h = (1 - update) * tf.tanh(terms[2] + tf.sigmoid(sums[0]) * terms[5]) + update * h
                else:
                    new_h = (tf.nn.relu if mode == "rnn_relu" else tf.tanh)(sums[0])
                live = (time < lengths)[:, None]
                h, c, rows[time] = tf.where(live, new_h, h), tf.where(live, new_c, c), tf.where(live, new_h, 0)
            outputs.append(tf.stack([rows[time] for time in range(STEPS)]))
            finals.append((h, c))
        x = tf.concat(outputs, 2)
    return [x, *map(tf.stack, zip(*finals, strict=True))][: 2 + (mode == "lstm")]


def by_cudnn(x, hidden, cell, lengths, mode, layers, ways, version):
    options = {"rnn_mode": mode, "direction": "bidirectional" if ways == 2 else "unidirectional"}
    weights, biases = (list(itertools.chain(*each)) for each in zip(*canonical(mode, layers, ways), strict=True))
    pack = raw.CudnnRNNCanonicalToParamsV2 if version else raw.CudnnRNNCanonicalToParams
    params = pack(num_layers=layers, num_units=UNITS, input_size=WIDTH, weights=weights, biases=biases, **options)
    options |= {"sequence_lengths": lengths} if version == "V3" else {}
    results = getattr(raw, f"CudnnRNN{version}")(input=x, input_h=hidden, input_c=cell, params=params, **options)
    return results[: 2 + (mode == "lstm")]


for mode, layers, ways, version in [
    ("gru", 2, 2, "V3"),
    ("lstm", 2, 1, ""),
    ("lstm", 2, 2, "V3"),
    ("rnn_relu", 1, 2, ""),
    ("rnn_tanh", 2, 1, "V3"),
]:
    case(
        f"cudnn-{mode}-{layers}x{ways}",
        lambda *inputs, form=(mode, layers, ways, version): by_cudnn(*inputs, *form),
        *(X, floats(layers * ways, BATCH, UNITS), floats(layers * ways, BATCH, UNITS, seed=1)),
        np.int32([4, 1, 3] if version == "V3" else [STEPS] * BATCH),
        free=[[None, None, WIDTH], *[[layers * ways, None, UNITS]] * 2, [None]],
        reference=lambda *inputs, form=(mode, layers, ways): by_the_manual(*inputs, *form),
    )

case(
    "cross-entropy",
    lambda logits, shares, labels: [
        raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=shares),
        raw.SparseSoftmaxCrossEntropyWithLogits(features=logits * 60, labels=labels),
    ],
    *(floats(3, 5), floats(3, 5, low=0, high=0.4), ints(3, low=0, high=5)),
)
case(
    "ctc-decoders",
    lambda logits, lengths: [
        raw.CTCGreedyDecoder(**(inputs := {"inputs": logits, "sequence_length": lengths})),
        raw.CTCGreedyDecoder(inputs=logits, sequence_length=lengths - 2, merge_repeated=True, blank_index=0),
        raw.CTCBeamSearchDecoder(**inputs, beam_width=3, top_paths=3),
        raw.CTCBeamSearchDecoder(**inputs, beam_width=20, top_paths=4, merge_repeated=False),
        raw.CTCBeamSearchDecoder(**inputs, beam_width=1, top_paths=1),
    ],
    *(floats(25, 6, 5), np.int32([25, 2, 17, 25, 9, 24])),
)
