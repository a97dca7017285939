"""What can be said of the images and manifests with no container engine and no cluster."""

import json
import re
import tomllib

import kubernetes_validate
import pytest
import typer
import yaml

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


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_is_answered(drafting_server, probe):
    assert drafting_server.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
