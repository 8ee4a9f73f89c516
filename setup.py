"""Maps components/ and pipelines/ into the shardline namespace. Metadata is in pyproject.toml."""

from setuptools import find_packages, setup

MAPPED = {"shardline.components": "components", "shardline.pipelines": "pipelines"}

packages = [*find_packages("src"), "shardline.templates"]
for package, folder in MAPPED.items():
    packages += [package, *(f"{package}.{name}" for name in find_packages(folder))]

setup(
    packages=packages,
    package_dir={"shardline": "src/shardline", **MAPPED},
    package_data={"": ["py.typed", "*.html", "*.css", "*.js"]},
)
