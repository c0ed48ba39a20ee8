import subprocess

import pytest

import tenure
from servers import TENURE, Fleet, certificates, secured, wait_until


@pytest.fixture(scope="module")
def node():
    """Its address, and the folder of each identity."""
    with Fleet() as fleet:
        address = secured(fleet).address
        issue = [TENURE, "issue", "identity", "robot", "--role=client", "--certificate"]
        subprocess.run(issue, cwd=fleet.dir, check=True, capture_output=True)
        yield address, fleet.dir / "tenure-cluster/clients"


def can_lock(url, **options):
    try:
        with tenure.connect(url, **options) as client, client.lock("k") as guard:
            return guard.is_held()
    except tenure.Denied:
        return False


def test_a_secret_goes_in_the_url_or_beside_it(node):
    address, clients = node
    ca, file = clients / "client/ca.crt", clients / "client/secret"
    secret = file.read_text().strip()
    assert can_lock(f"tenures://:{secret}@{address}?ca={ca}")
    assert can_lock(f"tenures://{address}?ca={ca}&secret_file={file}")
    assert can_lock(f"tenures://{address}", tls_ca=ca, secret=secret)
    assert can_lock(f"tenures://{address}", tls_ca=str(ca), secret_file=file)


def test_a_certificate_goes_in_the_url_or_beside_it(node):
    address, clients = node
    ca, [key] = clients / "robot/ca.crt", (clients / "robot").glob("*.key")
    cert = key.with_suffix(".crt")
    url = f"tenures://{address}?ca={ca}&cert={cert}&key={key}"
    wait_until("the node to read the new identity", lambda: can_lock(url))
    assert can_lock(f"tenures://{address}", tls_ca=ca, tls_cert=cert, tls_key=key)


def test_a_role_limits_what_it_may_do(node):
    address, clients = node
    files = {"tls_ca": clients / "viewer/ca.crt", "secret_file": clients / "viewer/secret"}
    with tenure.connect(f"tenures://{address}", **files) as viewer:
        assert viewer.status().quorum
        with pytest.raises(tenure.Denied):
            viewer.lock("k").acquire()


def test_wrong_credentials_are_refused_and_never_shown(node, tmp_path):
    address, clients = node
    with pytest.raises(tenure.Denied) as raised:
        tenure.connect(f"tenures://{address}", tls_ca=clients / "client/ca.crt", secret="hunter2")
    assert "hunter2" not in repr(raised.value)
    certificates(tmp_path)
    with pytest.raises(tenure.Denied, match="certificate"):
        tenure.connect(f"tenures://{address}", tls_ca=tmp_path / "ca.pem", secret="hunter2")
    with pytest.raises(tenure.Invalid, match="tenures://"):
        tenure.connect(f"tenure://{address}", secret="hunter2")
