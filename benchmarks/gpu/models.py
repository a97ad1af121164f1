"""Makes the models that are missing, all at once."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.gpu.contestants import LLAMA_CPP, Contestant, Shape
from benchmarks.gpu.report import note


def prepare(shapes: list[Shape], contestants: list[Contestant], scratch: Path | None) -> bool:
    """Makes every missing model at once, and says whether all were made."""
    missing = {
        shape: {
            each.model: each for each in contestants if each.runs(shape) and not (shape.folder / each.model).exists()
        }
        for shape in shapes
    }
    # Only bundles keep many cores busy. PyTorch crawls when its threads outnumber the cores, so they are shared out.
    total = sum(shape.cost for shape, models in missing.items() for model in models if model.startswith("bundle"))

    def prepare_shape(shape: Shape) -> bool:
        threads = max(1, round((os.cpu_count() or 1) * shape.cost / max(total, shape.cost)))
        shape.folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=scratch) as folder, ThreadPoolExecutor(1 + len(contestants)) as pool:
            checkpoint, written = Path(folder).resolve() / shape.name, None
            if any(each.label != LLAMA_CPP for each in missing[shape].values()):
                command = [
                    sys.executable,
                    Path(__file__).parents[1] / "shapes.py",
                    shape.config,
                    checkpoint,
                    *shape.flags,
                ]
                written = pool.submit(run_logged, command, shape.folder / "checkpoint.log", threads=1)

            def make(contestant: Contestant) -> bool:
                if contestant.label != LLAMA_CPP and not written.result():
                    return False
                return make_model(shape, contestant, checkpoint, threads)

            return all(list(pool.map(make, missing[shape].values())))

    with ThreadPoolExecutor(len(shapes)) as pool:
        return all(list(pool.map(prepare_shape, shapes)))


def make_model(shape: Shape, contestant: Contestant, checkpoint: Path, threads: int) -> bool:
    """A model gets its name only when it is whole."""
    with TemporaryDirectory(prefix="partial-", dir=shape.folder) as folder:
        target = Path(folder) / contestant.model
        made = run_logged(
            contestant.recipe(shape, checkpoint, target), shape.folder / f"{contestant.model}.log", threads
        )
        if made:
            target.rename(shape.folder / contestant.model)
    return made


def run_logged(command: list[object], log: Path, threads: int) -> bool:
    began, environment = perf_counter(), os.environ | {"OMP_NUM_THREADS": str(threads)}
    with log.open("w") as file:
        try:
            failed = subprocess.call(list(map(str, command)), stdout=file, stderr=file, env=environment)
        except OSError as error:
            print(error, file=file)
            failed = True
    note(f"{log.parent.name}: {'could not make' if failed else 'made'} {log.stem} in {perf_counter() - began:.0f} s")
    if failed:
        note(log.read_text(errors="replace")[-1500:])
    return not failed
