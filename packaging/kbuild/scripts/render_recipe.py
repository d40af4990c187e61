"""Renders a recipe with conda-build, asking no channel, and prints its name, build string and needs."""

import importlib
import json
import sys

if __name__ == "__main__":
    del sys.path[0]
    recipe, variants, work = sys.argv[1:]
    rendered = importlib.import_module("conda_build.api").render(
        recipe, variant_config_files=[variants], croot=work, finalize=False, bypass_env_check=True
    )
    if not rendered:
        sys.exit("The recipe skips this target.")
    metadata = rendered[0][0]
    # `render` passes over undefined variables, at which a build would stop.
    metadata.final = False
    metadata.parse_until_resolved(allow_no_other_outputs=True, bypass_env_check=True)
    facts = {"name": metadata.name(), "version": metadata.version(), "string": metadata.build_id()}
    print("\n" + json.dumps({**facts, "requirements": metadata.meta.get("requirements", {})}))
