import pytest

from netkiln.errors import UsageError
from netkiln.model.recipe import LayerRule, Recipe, is_recipe_file

from support.toys import save


def test_yaml_gives_the_same_recipe_back(tmp_path):
    changes = {"minutes": 2, "loss": {"class_weights": [1, 0.5]}, "augment": {"canvas": "photo", "crop": [32, 24]}}
    recipe = Recipe(layers=(LayerRule(match="größe: *", rate=0),), freeze=("no",)).changed(changes)
    assert Recipe.read(save(tmp_path / "r.yaml", recipe.to_yaml())) == recipe


def test_a_change_keeps_the_rest_of_its_section_and_replaces_the_length():
    recipe = Recipe(epochs=3).changed({"optimizer": {"decay": 0.1}}).changed({"steps": 5, "optimizer": {"rate": 2}})
    assert (recipe.epochs, recipe.steps, recipe.optimizer.decay, recipe.optimizer.rate) == (None, 5, 0.1, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    # To YAML 1.1, 1e-4 is text.
    text = "# mine\r\nepochs: 3  \r\n\r\noptimizer:\r\n\trate: 1e-4\r\naugment:\r\n"
    recipe = Recipe.read(save(tmp_path / "r.yaml", text.encode(encoding)))
    assert (recipe.epochs, recipe.optimizer.rate) == (3, 1e-4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epocs: 3", "epocs"),
        ("optimizer: {rate: -1}", "optimizer.rate"),
        ("optimizer: {rate: .nan}", "optimizer.rate"),
        ("steps: 3\nminutes: 1", "as steps and as minutes"),
        ("augment: {zoom: [2, 1]}", "zoom is"),
        ("version: 3", "Upgrade"),
        ("epochs: 3\nloss: [", "line 2"),
        ("- a", "is not a recipe"),
        ("epochs: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, words):
    with pytest.raises(UsageError, match=r"r\.yaml") as error:
        Recipe.read(save(tmp_path / "r.yaml", text))
    assert words in str(error.value)


def test_another_tools_settings_are_not_a_recipe(tmp_path):
    assert is_recipe_file(save(tmp_path / "ours.yaml", "epochs: 3\nbach: 2"))
    assert not is_recipe_file(save(tmp_path / "train.yaml", "max_epochs: 3\nlr: 0.1\nloss: log"))
    assert not is_recipe_file(save(tmp_path / "solver.prototxt", 'net: "a"\nbase_lr: 0.1'))
