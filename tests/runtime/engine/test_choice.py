"""`auto` and the pace of calls, on made-up GPUs that run their graphs on the CPU provider."""

import os
from dataclasses import replace

import pytest

from runtime import DeltaportError, Model
from runtime.bundle import Bundle
from runtime.engine import choice, pace, trial
from runtime.engine.runner import Runner
from runtime.engine.trial import Attempt, Trial
from runtime.providers.adapters import Adapter
from runtime.providers.cpu import Cpu
from runtime.providers.device import Device, Wishes
from runtime.providers.errors import DeviceOverloaded
from runtime.providers.table import PROVIDERS
from runtime.receipts import CACHE_VARIABLE


def pretend(real):
    def start(self, bundle, wishes):
        Device.__init__(self, bundle, wishes)
        self.adapter, self._sessions = kind.card, {}

    members = {name: getattr(Cpu, name) for name in ("session", "_unpacked", "allocate", "write", "read")}
    names = {"provider": real.provider, "label": real.label, "card": Adapter(0, "Radeon", "1.0", 2**33, 0)}
    kind = type(real.__name__, (Device,), members | names | {"__init__": start})
    return kind


def passed(program, token_seconds):
    return Trial(attempts=(Attempt(program=program, error=0.0, seconds={1: token_seconds, 16: 0.1, 64: 0.2}),))


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    kinds = {name: pretend(PROVIDERS[name]) for name in ("dml", "webgpu")}
    monkeypatch.setattr(choice, "GPUS", tuple(kinds.values()))
    monkeypatch.setattr(choice, "PROVIDERS", PROVIDERS | kinds)
    return kinds


@pytest.fixture
def trials(gpus, monkeypatch):
    """What a trial of each provider finds, and under "tried" those that were made."""
    results = {"dml": passed("dml", 0.1), "webgpu": passed("webgpu", 0.05), "tried": []}
    monkeypatch.setattr(trial, "_try_apart", lambda d: results["tried"].append(d.provider) or results[d.provider])
    return results


@pytest.mark.parametrize(("seconds", "winner"), [(0.05, "webgpu"), (0.5, "dml")])
def test_auto_takes_the_fastest_and_says_why(random_bundle, trials, seconds, winner):
    trials["webgpu"] = passed("webgpu", seconds)
    model = Model.load(random_bundle)
    assert (model.provider, model.adapter, model.decoder.runner.widths) == (winner, "Radeon", [1, 16, 64])
    assert model.notes[0].startswith(f"Chose {PROVIDERS[winner].label}, which reads 320 and writes")
    assert all(f"writes {1 / each:.1f} tokens" in model.notes[0] for each in (0.1, seconds))


@pytest.mark.parametrize(("mebibytes", "context"), [(8192, 65536), (565, 16384), (1, 4096)])
def test_the_default_context_is_the_models_own_or_the_most_that_fits(random_bundle, gpus, trials, mebibytes, context):
    gpus["webgpu"].card = Adapter(0, "Radeon", "1.0", 0, mebibytes << 20)
    sequence = Model.load(random_bundle, "webgpu").decoder.sequence
    assert (sequence.context, sequence.capacity) == (context, 2048)


def test_trials_are_remembered_by_bundle_device_and_driver(random_bundle, make_bundle, random_checkpoint, gpus, trials):
    def tried(bundle=random_bundle):
        trials["tried"].clear()
        Model.load(bundle)
        return trials["tried"]

    assert tried() == ["dml", "webgpu"]
    assert tried() == []
    gpus["dml"].card = replace(gpus["dml"].card, driver="2.0")
    assert tried() == ["dml"]
    gpus["webgpu"].card = replace(gpus["webgpu"].card, name="Arc")
    assert tried() == ["webgpu"]
    assert tried(make_bundle(random_checkpoint, "none")) == ["dml", "webgpu"]


def test_guessing_is_timed_once_a_load_wants_it_and_the_first_widths_stay(random_bundle, gpus, monkeypatch):
    tried, times = [], iter([0.05, 0.06])
    monkeypatch.setattr(trial, "_try_apart", lambda device: tried.append(0) or trial._try_here(device))
    monkeypatch.setattr(pace, "measure", lambda *_: {1: next(times), 16: 0.1})
    monkeypatch.setattr(pace, "measure_costs", lambda *_: tried.append("costs") or pace.Costs(guess=0.5))
    for speculate, expected in ((False, [0]), (False, []), (True, [0, "costs"]), (True, []), (False, [])):
        tried.clear()
        decoder = Model.load(random_bundle, "dml", speculate=speculate).decoder
        assert (tried, decoder.runner.seconds[1]) == (expected, 0.05)
    assert decoder._engine.costs.guess == 0.5


@pytest.mark.parametrize("lasting", [True, False])
def test_auto_remembers_a_lasting_failure_and_a_named_provider_tries_again(random_bundle, trials, lasting):
    trials["webgpu"] = Trial(fault="no device", lasting=lasting)
    for _ in range(2):
        model = Model.load(random_bundle)
        assert (model.provider, model.notes[0].endswith("Not WebGPU: no device.")) == ("dml", True)
    with pytest.raises(DeltaportError, match="cannot use WebGPU: no device"):
        Model.load(random_bundle, "webgpu")
    assert trials["tried"].count("webgpu") == (2 if lasting else 3)


def test_a_provider_that_fails_to_load_lets_go_before_the_next_one_starts(random_bundle, gpus, trials, monkeypatch):
    events = []

    def overloaded(self, *_):
        raise DeviceOverloaded("out of memory")

    monkeypatch.setattr(gpus["webgpu"], "session", overloaded)
    monkeypatch.setattr(gpus["webgpu"], "close", lambda self: events.append("closed"))
    monkeypatch.setattr(gpus["dml"], "allocate", lambda *a: events.append("allocated") or Cpu.allocate(*a))
    model = Model.load(random_bundle)
    assert (model.provider, events[:2]) == ("dml", ["closed", "allocated"])
    assert "Not WebGPU: out of memory" in model.notes[0]


def test_auto_never_takes_a_software_adapter(random_bundle, gpus, trials):
    for kind in gpus.values():
        kind.card = replace(kind.card, software=True)
    model = Model.load(random_bundle)
    assert (model.provider, trials["tried"]) == ("cpu", [])
    assert "Radeon is a software adapter" in model.notes[0]


def test_auto_survives_a_crash(random_bundle, gpus, tmp_path, monkeypatch):
    """The trial's process dies as it imports a library."""
    (tmp_path / "psutil.py").write_text(f"import os; os.{'_exit(5)' if os.name == 'nt' else 'abort()'}")
    monkeypatch.syspath_prepend(tmp_path)
    model = Model.load(random_bundle)
    assert (model.provider, model.notes[0].count("it crashed when it was tried")) == ("cpu", 2)


@pytest.fixture
def runner(random_bundle):
    bundle = Bundle.open(random_bundle)
    return Runner(Cpu(bundle, Wishes()), bundle.manifest.programs["dml"])


@pytest.mark.parametrize(
    ("overhead", "per_token", "widths"),
    [
        (0.07, 0.0004, [1, 16, 64, 512]),
        (0.15, 0.0007, [1, 16, 64, 512]),
        (0.1, 0.002, [1, 16, 64, 128]),
        (0.02, 0.006, [1, 16, 64]),
        (0.4, 0.02, [1, 16]),
    ],
)
def test_calls_are_as_wide_as_half_a_second_allows(runner, monkeypatch, overhead, per_token, widths):
    tried = []
    monkeypatch.setattr(pace, "time_call", lambda *a: tried.append(overhead + per_token * a[-1]) or tried[-1])
    assert list(pace.measure(runner, runner.start(2))) == widths
    assert max(tried[2:-1], default=0) <= pace.LONGEST_CALL


def test_a_gpu_that_hides_its_arithmetic_in_narrow_calls_is_never_reset(runner, monkeypatch):
    tried = []
    monkeypatch.setattr(pace, "time_call", lambda *a: tried.append(max(0.18, 0.0028 * a[-1])) or tried[-1])
    assert list(pace.measure(runner, runner.start(2))) == [1, 16, 64, 128]
    assert max(tried) < 1.5


def test_slow_narrow_calls_do_not_hide_a_quicker_kernel_for_prompts(runner, monkeypatch):
    monkeypatch.setattr(pace, "time_call", lambda *a: 0.015 + a[-1] * (0.01 if a[-1] <= 16 else 0.001))
    assert list(pace.measure(runner, runner.start(2))) == [1, 16, 64, 512]


def test_a_width_that_does_not_fit_the_memory_is_left_out(runner, monkeypatch):
    def time_call(runner, sequence, width):
        if width > 256:
            raise RuntimeError("8007000E Not enough memory resources are available")
        return 0.06 + 0.0004 * width

    monkeypatch.setattr(pace, "time_call", time_call)
    assert list(pace.measure(runner, runner.start(2))) == [1, 16, 64, 256]


@pytest.mark.parametrize(
    ("overhead", "tokens", "span"), [(400, 512, 512), (400, 130, 130), (400, 700, 512), (2, 128, 64), (2, 20, 16)]
)
def test_a_prompt_is_cut_by_what_calls_cost(runner, overhead, tokens, span):
    runner.seconds = {width: overhead + width for width in (1, 16, 64, 512)}
    assert next(runner.cut(runner.start(1024), 0, tokens)) == span


@pytest.mark.parametrize(("seconds", "depth", "width"), [(0.5, 10_000, 512), (0.5, 20_000, 64), (0.1, 20_000, 512)])
def test_calls_narrow_where_attention_would_make_them_too_long(runner, seconds, depth, width):
    runner.seconds = {width: seconds * (64 + width) / 576 for width in (1, 16, 64, 512)}
    assert next(runner.cut(runner.start(65536), depth, depth + 2000)) == depth + width
