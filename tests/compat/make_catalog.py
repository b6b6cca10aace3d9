"""Writes lazygrad/compat/catalog.json from the installed PyTorch. Run it when lazygrad follows a new release."""

import importlib
import inspect
import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import torch

CATALOG = Path(__file__).parents[2] / "lazygrad" / "compat" / "catalog.json"
# Programs use the private names of these packages, and names that their files only import. So all are listed.
THOROUGH = ("torch.nn", "torch.optim", "torch.autograd", "torch.amp", "torch.utils.data", "torch.distributions")
# Compilers and quantization have most of PyTorch's names. lazygrad has none of them, so it answers to any name there.
UNLISTED = ("ao", "fx", "onnx", "export", "quantization", "quantized", "quantizable", "qat", "intrinsic", "datapipes")
PRIVATE_BUT_LISTED = ("torch._C", "torch._tensor", "torch._utils", "torch._dynamo.exc", "torch.utils._pytree")


def files():
    """The modules that are files. PyTorch's own tests are left out."""
    root = Path(torch.__file__).parent
    paths = (x.relative_to(root.parent).with_suffix("").parts for x in root.rglob("*.py"))
    names = {".".join(parts).removesuffix(".__init__") for parts in paths if all(map(str.isidentifier, parts))}
    return {x for x in names if not x.startswith("torch.testing._internal") and not x.endswith("__main__")}


def is_listed(module):
    parts = module.split(".")
    if module in PRIVATE_BUT_LISTED or module.startswith("torch.utils.data._utils"):
        return True
    is_hidden = any(part.startswith("_") or part in UNLISTED for part in parts)
    return not is_hidden and (len(parts) <= 3 or module.startswith(THOROUGH))


def members(module):
    names = {name for name in {*vars(module), *dir(module)} if name.isidentifier() and not name.startswith("__")}
    return {name: getattr(module, name) for name in sorted(names - {"annotations"}) if hasattr(module, name)}


def has_identity(x):
    if inspect.isclass(x) or inspect.isroutine(x):
        return str(getattr(x, "__module__", None) or "torch").startswith("torch")
    return isinstance(x, torch.dtype | torch.layout | torch.memory_format)


def foreign_home(name, x):
    """Where another package keeps an object that one of PyTorch's files has imported."""
    module = str(getattr(x, "__module__", None))
    for original in () if module.startswith("torch") else (name, name.lstrip("_")):
        if getattr(sys.modules.get(module), original, None) is x:
            return f"{module}:{original}"
    return None


def kind(x):
    if inspect.isclass(x):
        return "errors" if issubclass(x, BaseException) else "classes"
    return "flags" if isinstance(x, bool) else "others"


def homes_of(listed, modules):
    """The name by which programs know each object: the public one with the shortest path."""
    places = defaultdict(list)

    def add(x, module, name):
        is_own = name in getattr(sys.modules[module], "__all__", ()) or getattr(x, "__module__", "") == module
        rank = (not is_own, "._" in module, module.count("."), name != getattr(x, "__name__", name))
        places[id(x)].append((rank, f"{module}:{name}"))

    for module, names in listed.items():
        for name, x in names.items():
            if has_identity(x):
                add(x, module, name)
                defined = str(getattr(x, "__module__", None)), getattr(x, "__name__", "")
                if defined[0] in modules and getattr(sys.modules[defined[0]], defined[1], None) is x:
                    add(x, *defined)
    return {key: min(found)[1] for key, found in places.items()}


def is_kept(module, home):
    package = home.replace(":", ".").partition(".")[0]
    return package in ("torch", "builtins") or (package in sys.stdlib_module_names and module.startswith(THOROUGH))


def describe(module, names, homes):
    entry, imported = defaultdict(list), defaultdict(list)
    for name, x in names.items():
        is_module = isinstance(x, ModuleType) and x.__name__ in sys.modules and "_internal" not in x.__name__
        home = x.__name__ + ":" if is_module else foreign_home(name, x) or homes.get(id(x))
        if home in (None, f"{module}:{name}"):
            entry[kind(x)].append(name)
        elif home != f"{module}.{name}:" and is_kept(module, home):
            source, original = home.split(":")
            imported[source].append(name if name == original else f"{name}={original}")
    entry |= {f"from {source}": found for source, found in imported.items()}
    return {key: " ".join(found) for key, found in sorted(entry.items())}


def definitions(listed, homes, modules):
    """The listed objects that each unlisted module defines. "*" stands for its other names."""
    found = defaultdict(dict)
    for x in (x for names in listed.values() for x in names.values() if id(x) in homes):
        module, name = getattr(x, "__module__", None), getattr(x, "__name__", "")
        if module in modules and module not in listed and getattr(sys.modules[module], name, None) is x:
            found[module][name] = x
    return {module: describe(module, dict(sorted(found[module].items())), homes) | {"others": "*"} for module in found}


def bases_of(listed, homes):
    """The listed subclasses of each class but `Module`, for `isinstance` with a base that lazygrad lacks."""
    found = defaultdict(set)
    for x in {x for names in listed.values() for x in names.values() if inspect.isclass(x)}:
        for base in x.__mro__[1:]:
            if base is not torch.nn.Module and base.__module__.startswith(THOROUGH) and id(base) in homes:
                found[homes[id(base)]].add(homes[id(x)])
    return {base: " ".join(sorted(subclasses)) for base, subclasses in sorted(found.items())}


def main():
    warnings.simplefilter("ignore")
    modules, listed = files(), {}
    for name in sorted(filter(is_listed, modules | {"torch._C"})):
        try:
            importlib.import_module(name)
        except Exception as error:
            print(f"{name} is not listed: {error!r}")
    modules |= {name for name in sys.modules if name.startswith("torch.") and "testing._internal" not in name}
    modules |= {name.rsplit(".", n)[0] for name in modules for n in range(name.count("."))}
    for name in sorted(filter(is_listed, modules & sys.modules.keys())):
        if not name.startswith(("torch.ops", "torch.classes")):
            listed[name] = members(sys.modules[name])
    homes, packages = homes_of(listed, modules), defaultdict(list)
    for name in sorted(modules - {"torch"}):
        packages[name.rpartition(".")[0]].append(name.rpartition(".")[2])
    described = {module: describe(module, names, homes) for module, names in listed.items()}
    catalog = {
        "packages": {name: " ".join(children) for name, children in packages.items()},
        "names": dict(sorted((described | definitions(listed, homes, modules)).items())),
        "subclasses": bases_of(listed, homes),
        "Tensor": " ".join(name for name in dir(torch.Tensor) if not name.startswith("__")),
    }
    CATALOG.write_text(json.dumps(catalog, indent=1) + "\n")


if __name__ == "__main__":
    main()
