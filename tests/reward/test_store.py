import itertools
import json
import shutil
from pathlib import Path

import pytest
from reward import world

from rewardcli.errors import ModelError, OutputError
from rewardcli.reward import store
from rewardcli.reward.store import open_reward
from rewardcli.services import train as training


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained.output_dir, tmp_path / "reward")


def test_overwriting_leaves_only_the_new_model_and_the_users_files(folder, dataset, checkpoint):
    (folder / "notes.txt").touch()
    with pytest.raises(OutputError, match="already holds"):
        world.train(dataset, folder)
    world.train(dataset, folder, overwrite=True, model=str(checkpoint))
    assert "base_model" in listing(folder)
    world.train(dataset, folder, overwrite=True, model=str(folder / "base_model"), recipe="classic")
    assert listing(folder) == ["ckpt.pt", "notes.txt", "reward.json", "tokenizer"]


@pytest.mark.parametrize("beside_a_model", [False, True])
def test_a_users_checkpoint_is_never_replaced(folder, dataset, tmp_path, beside_a_model):
    target = folder if beside_a_model else tmp_path
    before = world.write_checkpoint(target / "ckpt.pt").read_bytes()
    with pytest.raises(OutputError, match="did not write"):
        world.train(dataset, target, True, recipe="classic", model=str(target / "ckpt.pt"))
    assert (target / "ckpt.pt").read_bytes() == before


def test_an_interrupted_run_keeps_the_old_model(folder, dataset, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    before = listing(folder)
    monkeypatch.setattr(training, "measure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        world.train(dataset, folder, overwrite=True)
    assert listing(folder) == before
    assert open_reward(folder).scorer.block_size == world.N


def test_a_kill_at_any_rename_leaves_a_move_that_is_finished_later(
    trained, dataset, checkpoint, tmp_path, monkeypatch
):
    new = world.train(dataset, tmp_path / "new", recipe="classic", model=str(checkpoint)).output_dir
    rename = Path.replace
    for fatal in range(3):
        folder, calls = (
            shutil.copytree(trained.output_dir, tmp_path / str(fatal)),
            itertools.count(),
        )

        def die(path, target, fatal=fatal, calls=calls):
            if next(calls) == fatal:
                raise SystemExit
            return rename(path, target)

        monkeypatch.setattr(Path, "replace", die)
        with pytest.raises(SystemExit), store.writing(folder, overwrite=True) as stage:
            for name in listing(new):
                (shutil.copytree if name == "tokenizer" else shutil.copy)(new / name, stage / name)
        with pytest.raises(ModelError, match="unfinished"):
            open_reward(folder)
        with pytest.raises(OutputError, match="already holds"):
            world.train(dataset, folder)
        assert listing(folder) == listing(new)
        assert open_reward(folder).scorer.trunk


def edit_card(**changes):
    def edit(folder):
        path = folder / "reward.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_card(format_version=2), "format version 2"),
        (edit_card(block_size=0), "damaged: block_size"),
        (edit_card(uses_base_model=True), "base_model does not exist"),
        (lambda f: (f / "reward.json").write_text("{"), "not JSON"),
        (lambda f: (f / "reward.json").write_text("[]"), "not a JSON object"),
        (lambda f: (f / "reward.json").unlink(), "holds no reward.json"),
        (lambda f: (f / "reward.safetensors").unlink(), "missing"),
        (lambda f: (f / "reward.safetensors").write_bytes(b"cut"), "not the file that was trained"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        open_reward(folder)


def test_a_language_model_is_not_taken_for_a_reward_model(checkpoint):
    with pytest.raises(ModelError, match="no reward head"):
        open_reward(checkpoint)
