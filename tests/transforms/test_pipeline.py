import dataclasses
import xml.etree.ElementTree as xml

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcache as jc
from jaxcache.streaming import compiler
from jaxcache.transforms import (
    PIPELINE,
    STAGES,
    Factory,
    Info,
    Module,
    Transform,
    checking,
    deploy,
    picture_of,
    pipeline,
    rewrite,
    run,
)
from jaxcache.transforms.config import configured
from tests.transforms import plain_models as models

TABLE = models.random(0, table=(48, 32))["table"]
IDS = np.arange(3)[None]


def apply(table, tokens, positions):
    x = jax.lax.stop_gradient(table[tokens]) * 1.0
    return (jnp.tanh(x) + jnp.tanh(x) * np.linspace(0, 1, 32)) @ table.T


def logits_of(model):
    return model.step(model.params, model.init_cache(1, 8), IDS, IDS)[0]


def noting(log, name, stage, info=None, **settings):
    def note(graph, module):
        log.append(name)
        return graph, info or Info()

    return Transform(note, stage, name=name, **settings)


def test_infos_combine():
    a, b = Info(True, 2, True, False), Info(False, 3, False, False)
    assert (a | b, a & b) == (Info(False, 5, True, False), Info(False, 5, False, False))
    assert a | a == a & a == Info(True, 4, True, False)
    assert (b | Info(has_valid_shapes=True)).has_valid_shapes


def test_transforms_run_by_stage_and_then_in_order_and_are_reported():
    log = []
    stages = {"c": "compile", "b": "sharding", "a": "post_export", "b2": "sharding"}
    extra = [noting(log, name, stage) for name, stage in stages.items()]
    report = deploy(apply, TABLE, transforms=extra, check=False).report
    assert log == ["a", "b", "b2", "c"]
    assert list(dict.fromkeys(entry.stage for entry in report.values())) == list(STAGES)
    matches = {name: entry.info.num_matches for name, entry in report.items()}
    assert (matches["remove_no_ops"], matches["merge_common_subexpressions"]) == (2, 1)
    assert report["check"].info.skipped
    assert "remove_no_ops" in repr(report)


def test_a_users_transform_rewrites_each_graph():
    def tanh_to_sin(graph, module, *, factor: float = 1.0):
        def rule(editor, node):
            if node.op != "tanh":
                return None
            return editor.call(lambda x: jnp.sin(x) * factor, *node.inputs)

        graph, count = rewrite(graph, rule)
        return graph, Info.of(count)

    def host(table, graphs, tokens, positions):
        return graphs["a"](graphs["b"](graphs["a"](table[tokens]))) @ table.T

    module = Module(host, TABLE, {"a": jnp.tanh, "b": lambda x: jnp.tanh(x + 1)})
    extra, config = [Transform(tanh_to_sin, "post_export")], {"tanh_to_sin": {"factor": 2}}
    model = deploy(module, transforms=extra, config=config, check=False)
    assert model.report["tanh_to_sin"].info.num_matches == 3
    wanted = 2 * np.sin(2 * np.sin(2 * np.sin(TABLE[IDS]) + 1)) @ TABLE.T
    np.testing.assert_allclose(logits_of(model), wanted, atol=1e-4)


def test_a_failed_transform_stops_the_run_or_leaves_the_module_as_it_was():
    def spoil(graph, module):
        return dataclasses.replace(graph, nodes=graph.nodes[1:]), Info.of(1)

    broken = Transform(spoil, "post_export", leaves_valid_shapes=True)
    with pytest.raises(ValueError, match=r"nothing has made\nin the transform 'spoil'"):
        deploy(apply, TABLE, transforms=[broken])
    model = deploy(apply, TABLE, transforms=[broken], config={"spoil": {"skip_on_error": True}})
    assert "nothing has made" in model.report["spoil"].error
    np.testing.assert_allclose(logits_of(model), apply(TABLE, IDS, IDS), atol=1e-5)


def test_graphs_are_tidied_only_when_that_is_needed(monkeypatch):
    log = []
    for name, info in (
        ("merge_common_subexpressions", Info(is_clean=True)),
        ("check_shapes", Info(has_valid_shapes=True)),
    ):
        monkeypatch.setattr(pipeline, name, noting(log, name[:5], "compile", info).fn)
    needs = {"needs_clean_graph": True, "needs_valid_shapes": True}
    transforms = [
        noting(log, "a", "sharding", Info(skipped=True), **needs),
        noting(log, "b", "sharding", Info(is_clean=True), **needs),
        noting(log, "c", "sharding", leaves_clean_graph=True, **needs),
        noting(log, "off", "sharding", enabled=False, **needs),
    ]
    module = Module(lambda w, graphs, *ids: graphs["x"](w, *ids), TABLE, {"x": apply})
    _, report = run(module, [PIPELINE[1], *transforms])
    assert log == ["merge", "a", "b", "check", "c", "merge"]
    assert report["c"].info == Info(is_clean=True)


def test_yaml_as_an_editor_saves_it(tmp_path):
    draw = f"draw: {{enabled: yes, directory: '{tmp_path}/é'}}"
    text = "\r\n".join(["check:", "  enabled: no", draw, "shard:", ""])
    (path := tmp_path / "a b.yaml").write_bytes(text.encode("utf-8-sig"))
    model = deploy(apply, TABLE, config=path)
    assert model.report["check"].info.skipped
    assert (tmp_path / "é/model.svg").read_text() == model.pictures["model"].svg


def test_yaml_numbers_and_repeated_keys(tmp_path):
    def scale(graph, module, *, by: float = 1.0): ...

    transforms, path = [Transform(scale, "compile")], tmp_path / "config.yaml"
    path.write_text("scale: {by: 1e-20}")
    assert configured(transforms, path)[0].options == {"by": 1e-20}
    path.write_text("scale: {by: 2}\nscale: {enabled: true}")
    with pytest.raises(ValueError, match="'scale' is given twice"):
        configured(transforms, path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"match_atention": {}}, "no transform 'match_atention'. Did you mean 'match_attention'"),
        ({"check": {"enable": False}}, "check has no setting 'enable'"),
        ({"check": {"enabled": "no"}}, "check.enabled must be bool"),
        ({"shard": {"mesh": "2"}}, "shard.mesh must be"),
        ({"export": {"enabled": False}}, "`export` must run first"),
        ({"check": False}, "must be a mapping"),
        ({"set_up_caches": {"enabled": False}, "check": {"enabled": False}}, "set_up_caches"),
    ],
)
def test_a_wrong_config_is_refused(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        deploy(apply, TABLE, config=config)


def test_with_neither_a_model_nor_a_factory():
    with pytest.raises(TypeError, match="a model or a factory"):
        deploy()


def test_a_function_that_takes_no_positions_is_told_so():
    with pytest.raises(jc.transforms.DeployError, match="must take params, and tokens and pos"):
        deploy(lambda table, tokens: table[tokens], TABLE)


def test_the_check_keeps_within_a_short_max_length():
    assert deploy(apply, TABLE, max_length=3).report["check"].info.num_matches == 6


def test_the_check_brings_little_of_a_model_to_the_device(monkeypatch, small_budgets):
    def deep(layers, tokens, positions):
        x = jax.nn.one_hot(tokens, 128)
        for w in layers:
            x = jnp.tanh(x @ w)
        return x

    def make_plan(*args, real=compiler.make_plan):
        plans.append(real(*args))
        return plans[-1]

    plans, layers = [], [np.eye(128, dtype=np.float32) * i for i in range(1, 9)]
    monkeypatch.setattr(checking, "_ROOM", 1)
    monkeypatch.setattr(compiler, "make_plan", make_plan)
    deploy(deep, jc.offload(layers, "disk"))
    assert max(plan.device_bytes for plan in plans) < 3 * layers[0].nbytes


def test_a_factorys_weights_load_at_their_stage():
    log, spec = [], jax.ShapeDtypeStruct(TABLE.shape, TABLE.dtype)
    module = Module(lambda w, graphs, *ids: graphs["x"](w, *ids), spec, {"x": apply}, {}, (7,))
    factory = Factory(lambda: module, lambda specs: log.append(specs) or TABLE)
    extra = [noting(log, "before", "sharding"), noting(log, "after", "weight_load")]
    model = deploy(factory=factory, transforms=extra)
    assert (log, model.eos_token_ids) == (["before", spec, "after"], (7,))
    with pytest.raises(ValueError, match=r"loaded .*shape=\(4, 32\)"):
        deploy(factory=factory._replace(load=lambda specs: TABLE[:4]))
    with pytest.raises(ValueError, match="no values"):
        deploy(module)


def test_moving_a_module_moves_constants_and_the_hosts_parameters():
    def host(w, graphs, *ids):
        return graphs["x"](w["table"], *ids) + w["bias"]

    params = {"table": TABLE, "bias": jnp.ones(48)}
    module, _ = run(Module(host, params, {"x": apply}), PIPELINE[:2])
    moved = module.move(lambda value: jc.offload(value, "disk"))
    arrays = [*moved.params.values(), *moved.graphs["x"].constants.values()]
    assert [x.tier for x in arrays] == ["disk"] * 3
    done, _ = run(moved, PIPELINE[2:])
    assert done.step is not None


def test_pictures_are_valid_and_keep_names_as_text():
    code = compile("def f(w, t, p): return w[t].cumsum(1)", "<b>&.py", "exec")
    exec(code, found := {})
    before = xml.fromstring(picture_of(found["f"], TABLE).svg)
    assert {"<b>&.py:1", "cumsum"} <= set(before.itertext())
    model = deploy(*models.unrolled(None), check=False, config={"draw": {"enabled": True}})
    assert "attend" in xml.fromstring(model.pictures["model"].svg).itertext()
