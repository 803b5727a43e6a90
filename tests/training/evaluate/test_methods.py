import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from scipy.stats import poisson
from sklearn.metrics import r2_score

from cortexserve.errors import InputError
from cortexserve.recording import write_recording
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire.decoding import Window
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.linear import LinearDecoder
from models.emg.decoders.loading import TrainedDecoder, load_model
from models.emg.decoding import features_of
from tests.support.decoders import calibrate, decode
from tests.support.evaluation import CPU, quick_model, split_days
from training.emg.data import layout_of
from training.emg.provenance import fitted_bins, fitted_entry
from training.evaluate import command as evaluate
from training.evaluate.decoders import WienerDecoder
from training.evaluate.masked import bits_per_spike, reconstruct_hidden
from training.evaluate.methods import Evaluation, curve_lengths
from training.evaluate.tuning import tunable

TRAINED, CALIBRATION, BINS = 1600, 1200, 2000


def simulated(day, name):
    recording = simulate_recording(seconds=100, units=12, muscles=3, bin_size_s=0.05, day=day)
    return replace(recording, name=name, mask=np.arange(BINS) % 50 >= 5)


SEEN, LATER, LATEST = DAYS = simulated(0, "seen"), simulated(1, "later"), simulated(2, "latest")
LAYOUT = layout_of(SEEN)


@pytest.fixture(scope="module")
def models():
    steps = {"stream": 150, "cortexfm": 40}
    return {kind: quick_model(kind, [SEEN[:TRAINED]], steps[kind]) for kind in steps}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("evaluation")
    for recording in DAYS:
        write_recording(folder / "data" / f"{recording.name}.npz", recording)
    for kind, model in models.items():
        model.save(folder / kind, {}, "")
    return folder


def command(decoder, data, out, *more):
    return ["--decoder", str(decoder), "--data", str(data), "--out", str(out), "--device", "cpu", *more]


@pytest.fixture(scope="module")
def report(folder):
    more = "--tuning-steps", "20", "--save-tuned"
    return evaluate.main(command(folder / "stream", folder / "data", folder / "out", *more))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("training.evaluate.plots.write_plots", lambda *arguments: None)


def outcomes(model, recordings, methods, **more):
    days, _ = split_days(recordings, model.layout, model.training, 60)
    evaluation = Evaluation(TrainedDecoder(model, CPU), days, methods, 5, CPU, **more)
    return evaluation, [evaluation.run(day) for day in days]


def served(decoder, window, rest):
    """The labels and the service's output for the bins of `rest` that are in its mask."""
    calibration = calibrate(decoder, [window])[0] if window else decoder.uncalibrated
    return rest.emg[rest.mask], decode(decoder, calibration, rest.spikes)[rest.mask]


def score(truth, estimate):
    return pytest.approx(r2_score(truth, estimate, multioutput="variance_weighted"), abs=1e-5)


def with_emg(recording):
    return Window(recording.spikes, recording.emg, recording.mask)


def test_the_defaults_follow_the_protocol(report, models):
    decoder = TrainedDecoder(models["stream"], CPU)
    seen, later = (report["recordings"][name]["r2"] for name in ("seen", "later"))
    assert seen["spikes_only"] == score(*served(decoder, Window(SEEN.spikes[:TRAINED]), SEEN[TRAINED:]))
    rest = LATER[CALIBRATION:]
    assert later["zero_shot"] == score(*served(decoder, None, rest))
    assert later["spikes_only"] == score(*served(decoder, Window(LATER.spikes[:CALIBRATION]), rest))
    # The first 445 bins hold 400 that are in the mask.
    assert later["affine_400_bins"] == score(*served(decoder, with_emg(LATER[:445]), rest))

    days = [served(decoder, with_emg(day[:CALIBRATION]), day[CALIBRATION:]) for day in (LATER, LATEST)]
    each = [r2_score(*day, multioutput="variance_weighted") for day in days]
    assert report["groups"]["later days"]["r2"]["affine"] == {
        "mean": pytest.approx(np.mean(each), abs=1e-5),
        "std": pytest.approx(np.std(each), abs=1e-5),
        "pooled": score(*np.concatenate(days, axis=1)),
        "days": 2,
    }
    per_muscle = report["recordings"]["later"]["r2_per_muscle"]["affine"]
    assert list(per_muscle.values()) == pytest.approx(r2_score(*days[0], multioutput="raw_values"), abs=1e-5)
    assert min(later[method] for method in ("affine", "ridge_probe", "head_tuning", "wiener")) > 0.2


def test_it_writes_json_a_table_and_three_pictures(report, folder):
    assert json.loads((folder / "out/results.json").read_bytes()) == report
    table = (folder / "out/results.md").read_text(encoding="utf-8")
    row = [line for line in table.split("## Later days")[1].splitlines() if "**affine**" in line]
    assert f"{report['groups']['later days']['r2']['affine']['mean']:.3f}" == row[0].split("|")[2].strip()
    assert "layernorm_tuning: not applicable" in table and "bits_per_spike: not applicable" in table
    for name in ("traces", "muscles", "calibration"):
        assert imread(folder / f"out/{name}.png")[..., :3].std(axis=-1).max() > 0.2  # something in colour
    with pytest.raises(InputError, match="choose another --out"):
        evaluate.main(command("linear", folder / "data", folder / "out"))


def test_a_tuned_checkpoint_decodes_as_reported_and_knows_its_bins(report, folder):
    tuned = load_model(folder / "out/head_tuning")
    result = served(TrainedDecoder(tuned, CPU), Window(LATER.spikes[:CALIBRATION]), LATER[CALIBRATION:])
    assert report["recordings"]["later"]["r2"]["head_tuning"] == score(*result)
    days, _ = split_days([SEEN, LATER], LAYOUT, tuned.training, calibration_s=20)
    assert [(d.group, d.start) for d in days] == [
        ("training days", TRAINED),
        ("fine-tuned days", CALIBRATION),
    ]


@pytest.mark.parametrize("kind", ["stream", "cortexfm"])
def test_nothing_is_fitted_on_scored_bins(models, kind):
    methods = [name for name in evaluate.METHODS[1:-2] if kind == "cortexfm" or name != "layernorm_tuning"]
    original = [SEEN[: TRAINED + 100], LATER[: CALIBRATION + 100]]
    changed = [replace(one, spikes=one.spikes.copy(), emg=one.emg.copy()) for one in original]
    for one in changed:
        one.emg[-100:] = 50
        one.spikes[-50:] = 9
    for before, after in zip(
        *(outcomes(models[kind], days, methods)[1] for days in (original, changed)), strict=True
    ):
        assert list(before.estimates) == methods
        for method in methods:
            np.testing.assert_allclose(before.estimates[method][:50], after.estimates[method][:50], atol=1e-6)


@pytest.mark.parametrize(
    ("method", "changed"),
    [("head_tuning", "emg_head."), ("layernorm_tuning", "norm")],
)
def test_tuning_changes_only_its_own_weights(models, method, changed):
    model = models["cortexfm"]
    days, _ = split_days([LATER], LAYOUT, model.training, 60)
    tuned = Evaluation(TrainedDecoder(model, CPU), days, [method], 3, CPU).tuned[method].model
    before, after = model.tensors(), tuned.tensors()
    assert {n for n in before if not torch.equal(before[n], after[n])} == {n for n in before if changed in n}


def test_the_tuned_weights_are_as_many_as_on_the_card():
    with torch.device("meta"):
        network = CortexFM(LAYOUT, CortexFMSizes())
    counts = [sum(w.numel() for w in tunable(network, name)) for name in ("head_tuning", "layernorm_tuning")]
    assert counts == [37_633, 21 * 2 * 192]


def test_without_scaling_each_bin_is_decoded_once(models):
    decoded = []
    methods = ["zero_shot", "spikes_only", "affine", "ridge_probe"]
    outcomes(models["cortexfm"], [LATER[:1400]], methods, on_bins=decoded.append)
    assert sum(decoded) == 1400


@given(st.integers(0, BINS), st.floats(1, 120), st.permutations(range(12)))
def test_scoring_starts_after_all_that_was_fitted(trained, seconds, order):
    entries = [fitted_entry(SEEN[:trained])] if trained else []
    renamed = replace(SEEN, name="other", spikes=SEEN.spikes[:, order])
    first_unseen = max(trained, round(seconds / 0.05))
    if SEEN.mask[first_unseen:].sum() < 50:
        with pytest.raises(InputError, match="Nothing is left to score"):
            split_days([renamed], LAYOUT, {"recordings": entries}, seconds)
    else:
        [day], _ = split_days([renamed], LAYOUT, {"recordings": entries}, seconds)
        assert day.start == first_unseen
        assert max(curve_lengths(day).values()) <= day.start


@given(st.integers(0, 1436), st.integers(464, 1000))
def test_fitted_bins_are_found_in_a_file_that_is_cut_at_both_ends(first, length):
    training = {"recordings": [fitted_entry(SEEN[:1500])]}
    assert fitted_bins(training, SEEN[first : first + length]) == 1500 - first
    assert fitted_bins(training, SEEN[1500:]) == fitted_bins(training, LATER) == 0


def test_a_training_part_is_found_inside_the_file_that_it_was_cut_from():
    assert fitted_bins({"recordings": [fitted_entry(SEEN[700:1300])]}, SEEN) == 1300


def test_a_flat_stretch_does_not_make_two_days_the_same():
    one, other = (replace(day, spikes=day.spikes.copy()) for day in (SEEN, LATER))
    one.spikes[500:], other.spikes[500:] = 1, 1
    training = {"recordings": [fitted_entry(one)]}
    assert (fitted_bins(training, one), fitted_bins(training, other)) == (len(one), 0)


def test_the_start_of_another_file_is_not_scored(models):
    minival, copy = replace(SEEN[:800], name="minival"), replace(LATER[:1500], name="copy")
    days, skipped = split_days([minival, copy, LATER], LAYOUT, models["stream"].training, 20)
    assert [day.recording.name for day in days] == ["later"]
    assert "was fitted on it" in skipped["minival"] and "repeats the start of later" in skipped["copy"]


def test_units_and_muscles_are_matched_by_name(models):
    shuffled = replace(
        LATER,
        spikes=LATER.spikes[:, ::-1],
        unit_ids=LATER.unit_ids[::-1],
        emg=LATER.emg[:, [2, 1, 0]],
        muscles=("MUSCLE2", "other", "muscle0"),
    )
    methods = ["affine", "ridge_probe", "head_tuning", "wiener", "spikes_only"]
    [plain], [other] = (outcomes(models["stream"], [one], methods)[1] for one in (LATER, shuffled))
    assert not other.refused
    np.testing.assert_array_equal(other.estimates["spikes_only"], plain.estimates["spikes_only"])
    np.testing.assert_array_equal(other.day.recording.emg, LATER.emg * [1, np.nan, 1])
    with pytest.raises(InputError, match="no EMG of the muscles that are decoded"):
        split_days([replace(LATER, muscles=("a", "b", "c"))], LAYOUT, {}, 60)
    with pytest.raises(InputError, match=r"later does not fit .* 0\.05 s"):
        split_days([replace(LATER, bin_size_s=0.02)], LAYOUT, {}, 10)


def test_a_dead_day_does_not_stop_the_others(models):
    dead = replace(LATEST, spikes=LATEST.spikes * (np.arange(BINS) >= CALIBRATION)[:, None])
    _, (good, bad) = outcomes(models["stream"], [LATER, dead], ["affine", "ridge_probe"])
    assert list(good.estimates) == ["affine", "ridge_probe"]
    assert not bad.estimates and "No unit fires" in bad.refused["affine"]


def test_linear_gets_the_methods_that_need_no_weights(folder, tmp_path, no_plots):
    report = evaluate.main(command("linear", folder / "data/later.npz", tmp_path))
    assert set(report["not_applicable"]) == set(evaluate.METHODS) - {
        "recorded",
        "feedback",
        "affine",
        "ridge_probe",
        "wiener",
        "curve",
    }
    decoder, rest = LinearDecoder(), LATER[CALIBRATION:]
    calibration, _ = calibrate(decoder, [with_emg(LATER[:CALIBRATION])], bin_size_s=0.05)
    estimate = decode(decoder, calibration, rest.spikes)
    assert report["recordings"]["later"]["r2"]["affine"] == score(rest.emg[rest.mask], estimate[rest.mask])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--calibration-seconds", "nan"], "--calibration-seconds: it must be from"),
        (["--calibration-seconds", "500"], "Nothing is left to score"),
        (["--calibration-seconds", "2"], "No method gave a score"),
        (["--save-tuned"], "needs a checkpoint"),
    ],
)
def test_bad_options_are_named(folder, tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        evaluate.main(command("linear", folder / "data", tmp_path, *more))


def test_the_wiener_taps_are_means_of_past_bins():
    inputs = np.random.default_rng(0).normal(size=(30, 12)).astype(np.float32)
    features, _ = features_of(WienerDecoder(), replace(LAYOUT, bin_size_s=0.025), inputs)
    np.testing.assert_allclose(features[-1], inputs[-20:].T.reshape(120, 2).mean(axis=1), atol=1e-6)


def test_bits_per_spike_is_the_gain_in_poisson_likelihood():
    random = np.random.default_rng(0)
    rates = random.lognormal(-1, 1, (500, 4)) * [1, 1, 1, 1e-9]
    counts = random.poisson(rates)
    gain = poisson.logpmf(counts, rates).sum() - poisson.logpmf(counts, counts.mean(axis=0)).sum()
    assert bits_per_spike(counts, np.log(rates)) == pytest.approx(gain / counts.sum() / np.log(2))
    assert bits_per_spike(counts * 0, np.log(rates)) is None


def test_no_value_is_reconstructed_from_itself(models):
    part = LATER[10:42]
    inputs = part.spikes.astype(np.float32)
    rates, emg = reconstruct_hidden(models["cortexfm"], inputs, part, CPU)
    one_bin = (np.arange(32) == 13)[:, None]
    other_rates, _ = reconstruct_hidden(models["cortexfm"], inputs + np.float32(5) * one_bin, part, CPU)
    louder = replace(part, emg=part.emg + np.float32([0, 5, 0]) * one_bin)
    _, other_emg = reconstruct_hidden(models["cortexfm"], inputs, louder, CPU)
    assert (other_rates[13] == rates[13]).all() and other_emg[13, 1] == emg[13, 1]
    assert (other_rates != rates).any() and (other_emg != emg).any()


def test_it_runs_on_npz_without_the_optional_packages(folder, tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['pynwb', 'zarr', 'falcon_challenge', 'pydantic']));"
        "from training.evaluate.command import main; main(sys.argv[1:])"
    )
    arguments = command(
        folder / "cortexfm", folder / "data/seen.npz", tmp_path, "--methods", "bits_per_spike"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    bits = json.loads((tmp_path / "results.json").read_bytes())["recordings"]["seen"]["bits_per_spike"]
    assert abs(bits) < 1 and f"{bits:.3f}" in done.stdout
