"""Graphs that are wrong on purpose, as a faulty driver would make them. The manifest vouches for them."""

import gzip
import hashlib
import json

import onnx


def rewrite(file, content):
    file.write_bytes(content)
    manifest = json.loads((file.parent / "manifest.json").read_bytes())
    manifest["files"][file.name] = hashlib.sha256(content).hexdigest()
    manifest.pop("digest", None)
    (file.parent / "manifest.json").write_text(json.dumps(manifest))


def read_graph(file):
    return onnx.load_from_string(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())


def edit_graph(file, edit):
    edit((model := read_graph(file)).graph)
    rewrite(file, gzip.compress(model.SerializeToString()) if file.suffix == ".gz" else model.SerializeToString())


def swap_operator(file, old="QuickGelu", new="Tanh"):
    def edit(graph):
        for node in graph.node:
            if node.op_type == old:
                node.CopyFrom(onnx.helper.make_node(new, node.input, node.output))

    edit_graph(file, edit)


def pick_the_smallest(file):
    """The head's logits stay right, and its candidates do not."""

    def edit(graph):
        for attribute in (each for node in graph.node if node.op_type == "TopK" for each in node.attribute):
            attribute.i = 0 if attribute.name == "largest" else attribute.i

    edit_graph(file, edit)


def graph_file(folder, program, role, width=1):
    graphs = json.loads((folder / "manifest.json").read_bytes())["programs"][program]["graphs"]
    return folder / next(g["file"] for g in graphs if g["role"] == role and g["width"] in (width, None))
