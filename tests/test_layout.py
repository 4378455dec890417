"""What import-linter's layers leave unchecked."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("jaxrl", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("jaxrl.core.types") < order.index("jaxrl.agents.td3")
