"""Makes and scores llama.cpp's files for a checkpoint, with an importance matrix from our calibration text."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from export.pipeline.settings import WINDOW
from export.pipeline.source import Source
from quantize.corpus import built_in_calibration


@dataclass(frozen=True)
class LlamaCpp:
    root: Path
    """llama.cpp's source, with its programs in build/bin."""
    source: Source
    work: Path
    """Keeps what has been made, for one checkpoint."""
    threads: int

    def run(self, program: str, *arguments: object) -> str:
        return run_quietly(self.root / "build/bin" / program, *arguments)

    def file(self, kind: str) -> Path:
        """`kind` is a type such as Q4_K_M, or two such as Q4_1+Q4_1, where the second is the table's."""
        file, (layers, _, table) = self.work / f"{kind}.gguf", kind.partition("+")
        if file.exists():
            return file
        if kind == "F32":
            folder = self.source.definition.checkpoint.folder
            run_quietly(
                sys.executable, self.root / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", file
            )
        else:
            options = ["--imatrix", self._importance(), *["--token-embedding-type", table] * bool(table)]
            self.run("llama-quantize", *options, self.file("F32"), file, layers, self.threads)
        return file

    def scores(self, kind: str, text: Path, windows: int) -> tuple[float, float]:
        """The KL divergence from float32 and the share of equal first choices, on the second half of each window."""
        logits = self.work / f"{text.stem}-{windows}.logits"
        common = "--kl-divergence-base", logits, "-c", WINDOW, "-b", WINDOW, "--chunks", windows, "-t", self.threads
        if not logits.exists():
            self.run("llama-perplexity", "-m", self.file("F32"), "-f", text, "--no-escape", *common)
        report = self.run("llama-perplexity", "-m", self.file(kind), "--kl-divergence", *common)
        kl, top1 = (float(re.search(rf"{label}: +([\d.]+)", report)[1]) for label in (r"Mean +KLD", "Same top p"))
        return kl, top1 / 100

    def _importance(self) -> Path:
        if not (file := self.work / "importance.gguf").exists():
            tokens = self.source.windows(built_in_calibration(), WINDOW, 32).flatten().tolist()
            (text := self.work / "calibration.txt").write_text(self.source.chat.tokenizer.decode(tokens), "utf-8")
            options = "-c", WINDOW, "-t", self.threads, "--process-output", "--parse-special", "--no-ppl", "--no-escape"
            self.run("llama-imatrix", "-m", self.file("F32"), "-f", text, "-o", file, *options)
        return file


def run_quietly(*command: object) -> str:
    """Returns its output, and shows its log only if it fails."""
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace")
