"""Requests to the /abide routes."""

import io

import msgspec
import numpy as np

from cortexserve.atlas import to_matrices
from cortexserve.wire.frames import NPY_TYPE, pack_npy


def post(client, route, /, **body):
    content = msgspec.json.encode(body, enc_hook=lambda array: array.tolist())
    return client.post(f"/abide/{route}", content=content, headers={"content-type": "application/json"})


def post_npy(client, route, array, accept="*/*", **query):
    headers = {"content-type": NPY_TYPE, "accept": accept}
    return client.post(f"/abide/{route}", content=pack_npy(array), headers=headers, params=query)


def upload(client, route, files, phenotype=None, **fields):
    """`files` maps names to bytes, or is a list of such pairs."""
    parts = [("files", pair) for pair in (files.items() if isinstance(files, dict) else files)]
    parts += [("phenotype", ("participants.tsv", phenotype))] if phenotype else []
    return client.post(f"/abide/{route}", files=parts, data=fields)


def answer(response):
    assert response.status_code == 200, response.text
    return msgspec.json.decode(response.content)  # Unlike Python's own parser, it refuses NaN.


def refusal(response):
    return response.status_code, response.json()["code"]


def column(response, name):
    return [subject[name] for subject in answer(response)["subjects"]]


def r_matrix(vector):
    return to_matrices(np.tanh(vector.astype(float)), 1)


def as_csv(matrix):
    file = io.BytesIO()
    np.savetxt(file, matrix, "%.7f", ",")
    return file.getvalue()


def as_npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()
