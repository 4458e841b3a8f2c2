import ast
import inspect
import re
from collections import defaultdict

import pytest

import ohdsi_lite
from ohdsi_lite.io.resources import PACKAGE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", sorted(set(ohdsi_lite.__all__) - {"__version__"}))
def test_help_explains_what_a_public_name_takes_and_gives_with_an_example(name):
    public = getattr(ohdsi_lite, name)
    text = inspect.cleandoc(public.__doc__ or "")
    sections = dict(re.findall(r"^(\w+):\n((?:(?: .*)?(?:\n|\Z))+)", text, re.M))
    assert ">>> " in sections.get("Example", "")
    if inspect.isclass(public):
        assert sections.keys() & {"Attributes", "Args", "Methods"}
        return
    signature = inspect.signature(public)
    labels = re.findall(r"^    ([\w*, ]+):", sections.get("Args", ""), re.M)
    assert set(re.findall(r"\w+", " ".join(labels))) == set(signature.parameters)
    assert "Returns" in sections or signature.return_annotation is None


def test_only_public_names_are_offered():
    assert {"run_study", "InputError", "__version__"} <= set(dir(ohdsi_lite))
    assert "import_module" not in ohdsi_lite.__all__
    assert not hasattr(ohdsi_lite, "run_studies")


def test_no_public_class_name_is_defined_twice():
    files = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(path.relative_to(PACKAGE).as_posix())
    assert "StudyResults" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
