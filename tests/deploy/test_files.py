"""What can be said of the images and manifests with no container engine and no cluster."""

import json
import re
import shlex
import tomllib

import kubernetes_validate
import pytest
import typer
import yaml
from ray.scripts.scripts import cli as ray_command

from onward.cli import app
from tests.doc_examples import ROOT

DEPLOY = ROOT / "deploy"
DOCKERFILES = {path.name: path.read_text() for path in DEPLOY.glob("*.Dockerfile")}
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
KUBERNETES = DEPLOY / "kubernetes" / "cpu"
MANIFESTS = {
    name: yaml.safe_load((KUBERNETES / name).read_text())
    for name in yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
}
POD = MANIFESTS["deployment.yaml"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
RAY = {path.stem: yaml.safe_load(path.read_text()) for path in DEPLOY.glob("kubernetes/ray/*")}


def instruction(dockerfile, name):
    [arguments] = re.findall(rf"^{name} (.+)", DOCKERFILES[dockerfile], re.MULTILINE)
    return arguments


def serve_options(dockerfile, arguments):
    """As `onward serve` itself parses the container's command."""
    program, command, *flags = json.loads(instruction(dockerfile, "ENTRYPOINT"))
    assert program == "onward"
    parser = typer.main.get_command(app).commands[command]
    return parser.make_context(command, [*flags, *arguments]).params


@pytest.mark.parametrize("dockerfile", ["cpu.Dockerfile", "gpu.Dockerfile"])
def test_an_image_serves_where_it_is_expected(dockerfile):
    options = serve_options(dockerfile, json.loads(instruction(dockerfile, "CMD")))
    assert options["port"] == int(instruction(dockerfile, "EXPOSE"))
    assert options["port"] == CONTAINER["ports"][0]["containerPort"]
    assert not options["no_auth"]
    assert int(instruction(dockerfile, "USER")) == POD["securityContext"]["runAsUser"] != 0
    volumes = set(instruction(dockerfile, "VOLUME").split())
    assert volumes == {volume.split(":")[1] for volume in SERVICES["onward"]["volumes"]}
    assert volumes < {mount["mountPath"] for mount in CONTAINER["volumeMounts"]}


def test_the_build_context_holds_what_the_wheel_needs():
    kept = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {package.split("/")[0] for package in packages} | {project["project"]["readme"]}
    assert needed <= kept


def test_the_drain_ends_before_the_container_is_killed():
    drain = serve_options("cpu.Dockerfile", SERVICES["onward"]["command"])["drain_seconds"]
    assert drain < int(SERVICES["onward"]["stop_grace_period"].removesuffix("s"))
    drain = serve_options("cpu.Dockerfile", CONTAINER["args"])["drain_seconds"]
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + drain < POD["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_private_and_finds_its_files(name):
    service = SERVICES[name]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    for variable, value in service.get("environment", {}).items():
        if re.search("KEY|PASSWORD|TOKEN", variable):
            assert value is None or re.fullmatch(r"\$\{\w+:\?.+\}", value)
    sources = [volume.split(":")[0] for volume in service["volumes"]]
    assert all((DEPLOY / source).exists() for source in sources if source.startswith("."))


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_fits_the_kubernetes_schema(name):
    assert kubernetes_validate.validate(MANIFESTS[name], "1.37", strict=True) == "1.37"


def test_the_ray_manifests_fit_the_kubernetes_schema():
    spec = RAY["cluster"]["spec"]
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {}} | g["template"] for g in groups]
    for manifest in (*pods, RAY["service"], RAY["network-policy"]):
        assert kubernetes_validate.validate(manifest, "1.37", strict=True) == "1.37"
    assert f"\nray=={spec['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_ray_cluster_holds_what_its_server_asks_for():
    spec = RAY["cluster"]["spec"]
    [head], [group] = (
        spec["headGroupSpec"]["template"]["spec"]["containers"],
        spec["workerGroupSpecs"],
    )
    ray_flags, serve_flags = map(shlex.split, head["args"][0].split("&& exec onward serve"))
    options = serve_options("gpu.Dockerfile", serve_flags)
    start = ray_command.commands["start"].make_context("start", ray_flags[5:]).params
    assert options["ray_address"].endswith(f":{start['port']}")
    assert (start["include_dashboard"], start["disable_usage_stats"]) == (False, True)
    [node] = group["template"]["spec"]["containers"]
    gpus = node["resources"]["limits"]["nvidia.com/gpu"] * group["replicas"]
    assert gpus == options["tensor_parallel_size"] * options["data_parallel_size"]


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_is_answered(drafting_server, probe):
    assert drafting_server.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
