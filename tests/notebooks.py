"""Runs a notebook of the tour in a real kernel, as Run All would."""

import sys
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

TOUR = Path(__file__).parents[1] / "notebooks"


def run_all(name):
    """Its text, and the number of its pictures."""
    manager = AsyncKernelManager(transport="ipc", ip=str(Path("kernel").absolute()))
    manager.kernel_spec.argv[0] = sys.executable
    notebook = nbformat.read(TOUR / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, km=manager).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    texts = (o.get("text") or o.get("evalue") or o["data"]["text/plain"] for o in outputs)
    return "\n".join(texts), sum("image/png" in output.get("data", ()) for output in outputs)
