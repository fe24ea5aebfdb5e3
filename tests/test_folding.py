import numpy as np
import pytest

from whisperjet import calibration, folding
from whisperjet.audio.sample import sample_audio


@pytest.mark.parametrize("seed", range(40))
def test_a_fold_keeps_the_audio_and_the_pins_and_weighs_1500_positions(seed):
    random = np.random.default_rng(seed)
    heard = int(random.choice([random.integers(1, 1501), random.integers(1300, 1501)]))
    pinned = tuple(random.choice(1500, 48, replace=False).tolist())
    plan = folding.Folding(pinned, int(random.integers(1, 250)), int(random.integers(1, 9)))
    fold = folding.padded(heard, plan)
    assert np.array_equal(fold.positions[:heard], np.arange(heard))
    assert (np.diff(fold.positions) > 0).all()
    assert not fold.bias[np.isin(fold.positions, [*range(heard), *plan.pinned])].any()
    assert set(plan.pinned) <= set(fold.positions.tolist())
    assert np.exp(fold.bias).sum() == pytest.approx(1500, rel=1e-5)
    assert len(fold) <= heard + folding.MARGIN + 48 + plan.runs * plan.cluster
    assert fold.sources.max() < fold.frames // 2


def test_convolving_only_the_start_of_the_padding_is_exact(loaded):
    model, samples = loaded("tiny", "float32"), sample_audio()
    fold, runner = folding.padded(folding.audio_positions(len(samples)), None), model.engine.runner
    short = model.engine.call(lambda: runner.states(runner.prepare(samples, fold.frames), fold))
    assert fold.frames < 1000
    np.testing.assert_allclose(short, model.encode(model.log_mel(samples)), atol=1e-3)


def test_the_default_path_stays_near_the_exact_one(loaded):
    exact, default = loaded("base", "float32"), loaded("base")
    reference = calibration.listen(exact, sample_audio(), "en")
    folded = calibration.forced_logits(default, reference, default.checkpoint.settings.folding)
    assert default.checkpoint.settings.folding
    assert calibration.divergence(calibration.forced_logits(exact, reference, None), folded).mean() < 0.01
