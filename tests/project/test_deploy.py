"""What can be checked of deploy/ without a container engine or a cluster."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import trustme
import yaml
from typer.testing import CliRunner

from gateway.cli.main import app
from gateway.config.load import load
from gateway.config.settings import Server
from gateway.receipts.signing import KeySource
from gateway.telemetry import metrics
from gateway.web.server import config_file
from tests import ROOT
from tests.support.programs import program
from tests.support.signals import Scrape

CHART = ROOT / "deploy/helm/effect-gateway"
ALERTS = CHART / "monitoring/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
OPERATIONS = (ROOT / "docs/operations.md").read_text()
MONITORING = (ROOT / "docs/monitoring.md").read_text()

EVERYTHING = {
    "name": "payments-prod",
    "workers": 4,
    "reload": True,
    "drainSeconds": 300,
    "secrets": {"tls": "certificate"},
    "database": {"toolsRole": "effect_tools"},
    "server": {"prepared_statements": False, "lease_seconds": 7.5, "retention_days": "forever"},
    "config": '[tools.crm]\nurl = "https://crm.example.com"\nheaders = { X-Key = "${CRM_TOKEN}" }',
    "env": {"OTEL_BSP_MAX_QUEUE_SIZE": 10_000_000},
    "extraArgs": ["--confirm-key-change"],
    "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    "networkPolicy": {"from": []},
    "serviceAccountName": "payments",
    "migration": {"podAnnotations": {"mesh": "off"}, "podLabels": {"team": "billing"}},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
}


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def checked(path, environment):
    """The configuration, once `check` has passed it with only these variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", dict(environment))
        result = CliRunner().invoke(app, ["--config", str(path), "check"])
        assert result.exit_code == 0, result.exception
        return load(path)


def assert_is_a_command(arguments):
    assert CliRunner().invoke(app, [*arguments, "--help"]).exit_code == 0, arguments


def render(values, status=0):
    command = [program("helm"), "template", "prod", CHART, "--values", "-"]
    output = run(*command, input=json.dumps(values), status=status)
    if status:
        return output
    prefix = "prod-effect-gateway"
    return {
        each["kind"] + each["metadata"]["name"].removeprefix(prefix): each
        for each in yaml.safe_load_all(output)
    }


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_renders_pods_that_can_start_and_drain(values, tmp_path, monkeypatch):
    (tmp_path / "values.json").write_text(json.dumps(values))
    run(program("helm"), "lint", "--strict", CHART, "--values", tmp_path / "values.json")
    objects = render(values)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "tls.crt")
    authority.private_key_pem.write_to_path(tmp_path / "tls.key")
    secret = ["DATABASE_URL", "TOOLS_DATABASE_URL", "CHECKPOINT_KEY", "TICKET_KEY", "METRICS_TOKEN"]
    for kind, maps, variables in [
        ("Job-migrate", "ConfigMap-migrate", ["DATABASE_URL"]),
        ("Deployment", "ConfigMap", [*secret, "CRM_TOKEN"]),
    ]:
        pod = objects[kind]["spec"]["template"]["spec"]
        [container] = pod["containers"]
        assert_is_a_command(container["args"])
        assert pod.get("serviceAccountName") == values.get("serviceAccountName")
        mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
        volumes = {each["name"]: each for each in pod["volumes"]}
        assert mounts.keys() == volumes.keys()
        assert volumes["config"]["configMap"]["name"] == objects[maps]["metadata"]["name"]
        assert f"{mounts['config']}/gateway.toml" in (ROOT / "deploy/Dockerfile").read_text()
        text = objects[maps]["data"]["gateway.toml"]
        (tmp_path / "gateway.toml").write_text(text.replace(mounts.get("tls", "\0"), str(tmp_path)))
        config = checked(tmp_path / "gateway.toml", dict.fromkeys(variables, "x" * 16))

    assert (config.server.workers, str(config.server.state_dir)) == (
        values.get("workers", 1),
        mounts["state"],
    )
    assert config.server.listen == f"0.0.0.0:{container['ports'][0]['containerPort']}"
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + config.server.drain_seconds + 10
    scheme = "HTTPS" if config.server.tls_cert_file else "HTTP"
    probes = [container[f"{name}Probe"]["httpGet"] for name in ("liveness", "readiness")]
    assert [(each["path"], each["scheme"]) for each in probes] == [
        ("/healthz", scheme),
        ("/readyz", scheme),
    ]
    assert "effect-gateway-owner" not in json.dumps(pod)

    # The manual restores with this file and two variables.
    (tmp_path / "gateway.toml").write_text(text)
    monkeypatch.setattr(os, "environ", dict.fromkeys(["DATABASE_URL", "CHECKPOINT_KEY"], "x"))
    assert load(tmp_path / "gateway.toml", need_secrets=False).tools.keys() == config.tools.keys()


def test_the_chart_refuses_sql_tools_without_their_role():
    values = {"config": '[tools.db]\nkind = "sql"'}
    assert "SQL tools need database.toolsRole" in render(values, status=1)
    assert render(values | {"database": {"gatewayRole": "", "toolsRole": "effect_tools"}})


def test_with_reload_a_new_tool_and_its_port_reach_pods_that_are_not_replaced():
    tool = '[tools.queue]\nurl = "https://queue.example.com"\nlisten = "0.0.0.0:8471"'
    before, after = render({"reload": True}), {"reload": True, "config": tool, "toolPorts": [8471]}
    objects = render(after)
    assert objects["Deployment"] == before["Deployment"]
    assert tool in objects["ConfigMap"]["data"]["gateway.toml"]
    [container] = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["args"] == ["serve", "--watch"]
    assert "subPath" not in json.dumps(container)  # such a mount is never updated
    ports = objects["Service"]["spec"]["ports"]
    assert [(e["port"], e["targetPort"]) for e in ports] == [(8470, "gateway"), (8471, 8471)]
    [allowed] = objects["NetworkPolicy"]["spec"]["ingress"]
    assert [each["port"] for each in allowed["ports"]] == ["gateway", 8471]

    assert render(after | {"server": {"lease_seconds": 5}})["Deployment"] != before["Deployment"]
    assert render({"config": tool})["Deployment"] != render({})["Deployment"]
    assert "0.0.0.0:8472" in render(after | {"toolPorts": [8472]}, status=1)
    assert "gateway's own port" in render(after | {"service": {"port": 8471}}, status=1)


def test_the_manual_names_each_setting_that_takes_a_restart():
    [listed] = re.findall(r"### What takes a restart\n(.*?)\n#", OPERATIONS, re.DOTALL)
    named = set(re.findall(r"`(\w+)`", listed)) & Server.model_fields.keys()
    assert named == {*config_file.FIXED, *config_file.FIXED_ON_OR_OFF}


def test_the_charts_selectors_find_what_they_should():
    objects = render(EVERYTHING)
    pods = {
        kind: objects[kind]["spec"]["template"]["metadata"]["labels"]
        for kind in ("Deployment", "Job-migrate")
    }

    def selected(selector):
        return [kind for kind, labels in pods.items() if selector.items() <= labels.items()]

    spec = {kind: each.get("spec") for kind, each in objects.items()}
    assert selected(spec["Service"]["selector"]) == ["Deployment"]
    assert selected(spec["PodDisruptionBudget"]["selector"]["matchLabels"]) == ["Deployment"]
    assert selected(spec["NetworkPolicy"]["podSelector"]["matchLabels"]) == list(pods)
    assert selected({"team": "billing"}) == ["Job-migrate"]
    assert spec["Job-migrate"]["template"]["metadata"]["annotations"] == {"mesh": "off"}
    assert "ingress" not in spec["NetworkPolicy"]  # with nobody listed, nobody is let in
    watched = spec["ServiceMonitor"]["selector"]["matchLabels"]
    assert watched.items() <= objects["Service"]["metadata"]["labels"].items()
    assert spec["PrometheusRule"]["groups"][0]["rules"] == RULES
    assert json.loads(objects["ConfigMap-dashboard"]["data"]["effect-gateway.json"]) == DASHBOARD
    assert spec["Deployment"]["template"]["spec"]["containers"][0]["env"][0]["value"] == "10000000"
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == version("effect-gateway")


def test_the_chart_refuses_a_misspelt_value_and_a_drain_that_it_would_not_wait_for():
    assert "replicaCount" in render({"replicaCount": 3}, status=1)
    assert "drain_seconds" in render({"server": {"drain_seconds": 600}}, status=1)


def test_the_manuals_values_render():
    [values] = re.findall(r"```yaml\n(.*?)```", OPERATIONS, re.DOTALL)
    toml = render(yaml.safe_load(values))["ConfigMap"]["data"]["gateway.toml"]
    assert tomllib.loads(toml)["tools"]


def test_compose_gives_each_service_what_it_needs(tmp_path):
    for folder in ("deploy", "policies"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns(".env"))
    folder, bare = tmp_path / "deploy/compose", {"PATH": os.environ["PATH"]}
    command = [program("docker-compose"), "config", "--format", "json"]
    assert "run ./secrets.sh" in run(*command, cwd=folder, env=bare, status=1)
    program("openssl")
    run(folder / "secrets.sh")
    assert "was left as it is" in run(folder / "secrets.sh", status=1)
    assert (folder / ".env").stat().st_mode & 0o777 == 0o600

    services = json.loads(run(*command, cwd=folder, env=bare))["services"]
    mounts = [each for service in services.values() for each in service.get("volumes", [])]
    assert all(Path(each["source"]).exists() for each in mounts if each["type"] == "bind")
    ports = [each for service in services.values() for each in service.get("ports", [])]
    assert {each["host_ip"] for each in ports} == {"127.0.0.1"}
    assert_is_a_command(services["migrate"]["command"])
    for replica in (services["gateway-1"], services["gateway-2"]):
        config = checked(folder / "config/gateway.toml", replica["environment"])
        assert_is_a_command(replica["command"])
        assert "--watch" in replica["command"]
        assert replica["volumes"][0]["source"] == str(folder / "config")
        assert KeySource(config).load() and KeySource(config, "tickets").load()
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", replica["stop_grace_period"]).groups()
        assert int(minutes) * 60 + int(seconds) >= config.server.drain_seconds + 10
        assert services["postgres"]["environment"]["OWNER_PASSWORD"] not in json.dumps(replica)
    run(program("promtool"), "check", "config", "--syntax-only", folder / "prometheus.yaml")


def test_the_image_is_built_from_all_that_the_wheel_holds_and_is_not_root():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    copied = {
        name for line in re.findall(r"COPY ([^-].*) \S+", dockerfile) for name in line.split()
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    held = project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    assert copied >= {*held, project["project"]["readme"], "pyproject.toml", "constraints.txt"}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE) == ["10001"]
    assert_is_a_command(json.loads(re.search(r"^CMD (.*)", dockerfile, re.MULTILINE)[1]))


def queries():
    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    return [rule["expr"] for rule in RULES] + panels


def unknown(query, scrape):
    """The metrics, labels and values in a query that a gateway does not emit."""
    found, labels = [], {"job"}
    for name, matchers in re.findall(r"(effect_gateway_\w+)(?:\{(.*?)\})?", query):
        series = [sample.labels for sample in scrape.samples if sample.name == name]
        # A gauge for each webhook has no series where there is no webhook.
        declared = [gauge.labels for gauge in metrics.GAUGES if gauge.name == name]
        if not series and f"# TYPE {name} gauge" not in scrape.text:
            found.append(name)
        labels.update(*series, *declared)
        for label, pattern in re.findall(r'(\w+)=~?"([^$].*?)"', matchers):
            for choice in pattern.split("|"):
                if not any(re.fullmatch(choice, each.get(label, "")) for each in series):
                    found.append(choice)
    grouped = ", ".join(re.findall(r"\bby \((.*?)\)", query)).split(", ")
    return found + [label for label in grouped if label and label not in labels]


def test_alerts_and_the_dashboard_ask_only_for_what_a_gateway_emits(gateway):
    scrape = Scrape(gateway.replicas[0], gateway.operator.token)
    variables = [each["query"] for each in DASHBOARD["templating"]["list"]]
    assert [name for query in queries() + variables for name in unknown(query, scrape)] == []
    planted = 'sum by (caller) (effect_gateway_calls_total{result="lost"} + effect_gateway_none)'
    assert unknown(planted, scrape) == ["lost", "effect_gateway_none", "caller"]
    run(program("promtool"), "check", "metrics", input=scrape.text)


def test_each_alert_fires_on_its_trouble_and_none_on_a_healthy_gateway(tmp_path):
    # As text, or YAML would take promtool's 0x40 for the number 64.
    cases = yaml.load(Path(__file__).with_name("alert_cases.yaml").read_text(), yaml.BaseLoader)
    assert cases.keys() - {"healthy"} == {rule["alert"] for rule in RULES}
    begins = {name: int(case.pop("at", 41)) for name, case in cases.items()}
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": f"effect_gateway_{series}", "values": values}
                for series, values in (cases["healthy"] | changed).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}]
                    * (minute >= begins[name]),
                }
                for minute in range(41)
            ],
        }
        for name, changed in cases.items()
    ]
    (tmp_path / "tests.yaml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": tests}))
    run(program("promtool"), "test", "rules", tmp_path / "tests.yaml")

    parsed = [
        {"record": f"query{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries())
    ]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": parsed}]}))
    run(program("promtool"), "check", "rules", tmp_path / "rules.yaml")


def test_the_manual_has_each_metric_and_each_alert():
    every = [*metrics.SHARED_METRICS, *metrics.GAUGES]
    names = [each.name.removeprefix("effect_gateway_") for each in every]
    names += [rule["alert"].removeprefix("EffectGateway") for rule in RULES]
    assert [name for name in names if f"| `{name}` |" not in MONITORING] == []
