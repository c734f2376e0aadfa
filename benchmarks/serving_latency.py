"""One client's latency over HTTP with binary tensors, from the first request after the server says ready.

    python -m benchmarks.serving_latency MODEL... [--batch 2] [--device cuda --precision fp16]

All the models are in one server. Beside each lies `io.npz`, with inputs as `in/NAME` and TensorFlow's answers as
`out/NAME`, and every reply is checked against those. Other options go to `graphkiln serve`.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.serving_models import check_answers, read_samples, stage_means, stock_repository
from graphkiln.serve.datatypes import DATATYPES
from tests.serve.launch import Client, Server, binary_request


def plain_client(address, model, inputs):
    client, request = Client(address), binary_request(inputs)
    return client.connection, lambda: client.send(model, *request)


def stock_client(address, model, inputs):
    import tritonclient.http as triton

    client = triton.InferenceServerClient(address)
    tensors = [
        triton.InferInput(name, a.shape, DATATYPES[a.dtype]).set_data_from_numpy(a) for name, a in inputs.items()
    ]

    def infer():
        result = client.infer(model, tensors)
        return {entry["name"]: result.as_numpy(entry["name"]) for entry in result.get_response()["outputs"]}

    return client, infer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--requests", type=int, default=2000, help="for each model, or as many as fit in --seconds")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tritonclient", action="store_true", help="send with tritonclient, and not http.client")
    options, passed_on = parser.parse_known_args()
    samples = {model.parent.name: read_samples(model, options.batch) for model in options.models}
    connect = stock_client if options.tritonclient else plain_client

    with tempfile.TemporaryDirectory() as folder:
        stock_repository(Path(folder), options.models, options.batch)
        started = time.perf_counter()
        with Server("--model-repository", folder, "--precision", options.precision, *passed_on, patience=900) as server:
            print(f"Ready after {time.perf_counter() - started:.1f} s.")
            for name, (inputs, wanted) in samples.items():
                connection, infer = connect(server.http, name, inputs)
                assert server.get("/v2/health/ready")[0] == 200
                times, replies, deadline = [], [], time.perf_counter() + options.seconds
                with closing(connection):
                    while len(times) < options.requests and (len(times) < 5 or time.perf_counter() < deadline):
                        started = time.perf_counter()
                        replies.append(infer())
                        times.append((time.perf_counter() - started) * 1000)
                error = max(check_answers(reply, wanted, options.precision) for reply in replies)
                median, p99 = np.percentile(times, [50, 99])
                print(f"{name}: {len(times)} requests, largest error {error:.1e}")
                print(
                    f"  first {times[0]:.2f} ms ({times[0] / median:.2f} of the median), median {median:.2f} ms, ",
                    end="",
                )
                print(f"p99 {p99:.2f} ms, slowest {max(times):.2f} ms")
                print(f"  mean ms in the server: {stage_means(server, name)}")
            print(*(line for line in server.log.splitlines() if "Serving" in line), sep="\n")


if __name__ == "__main__":
    main()
