//! Has a host's containerd run a container, as kubelet would. curl speaks gRPC's HTTP/2.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use billet_qemu::{Lab, system_command};

const PORT: u16 = 10010;
/// The `NamespaceOption` of a pod on the host's network.
const HOST_NETWORK: [u8; 2] = [1 << 3, 2];

/// To build in: containerd then serves CRI on TCP too.
pub fn config() -> String {
    format!(
        "image.files = [{{ path = '/etc/tcp.toml', text = \"version = 3\\ngrpc.tcp_address = ':{PORT}'\" }}]\n\
         containerd.settings = {{ imports = ['/etc/tcp.toml'], plugins.'io.containerd.grpc.v1.cri'.disable_tcp_service = false }}"
    )
}

/// A protobuf field that holds a text or a message, of less than 16 KiB.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let [low, high] = [body.len() & 0x7f, body.len() >> 7].map(|bits| u8::try_from(bits).unwrap_or(0));
    [&[number << 3 | 2, low | 0x80, high][..], &body].concat()
}

/// Returns the first field of the answer, which is an id.
fn call(lab: &Lab, host: IpAddr, method: &str, fields: &[&[u8]]) -> Result<Vec<u8>> {
    let message = fields.concat();
    let request = lab.write("grpc", [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat())?;
    let mut curl = system_command("curl", "curl")?;
    curl.args(["-sS", "-m", "200", "--noproxy", "*", "--http2-prior-knowledge", "-D", "/dev/stderr"]);
    curl.args(["-H", "content-type: application/grpc", "-H", "te: trailers", "--data-binary", &format!("@{request}")]);
    let answer = curl.arg(format!("http://{}/runtime.v1.{method}", SocketAddr::new(host, PORT))).output()?;
    let headers = String::from_utf8_lossy(&answer.stderr);
    ensure!(headers.contains("grpc-status: 0"), "{method}: {headers}");
    Ok(answer.stdout.get(7..).unwrap_or_default().to_vec())
}

/// Pulls an image whose entry point is a shell, and starts it with a script.
pub fn run(lab: &Lab, host: IpAddr, image: &str, script: &str) -> Result<()> {
    let (image, name) = (field(1, &[image.as_bytes()]), field(1, &[b"own"]));
    call(lab, host, "ImageService/PullImage", &[&field(1, &[&image])])?;
    let metadata = field(1, &[&name, &field(2, &[b"1"]), &field(3, &[b"default"])]);
    let pod = [metadata, field(8, &[&field(2, &[&field(1, &[&HOST_NETWORK])])])].concat();
    let id = call(lab, host, "RuntimeService/RunPodSandbox", &[&field(1, &[&pod])])?;
    let linux = field(15, &[&field(2, &[&field(3, &[&HOST_NETWORK])])]);
    let container = field(2, &[&field(1, &[&name]), &field(2, &[&image]), &field(4, &[script.as_bytes()]), &linux]);
    let id = call(lab, host, "RuntimeService/CreateContainer", &[&field(1, &[&id]), &container, &field(3, &[&pod])])?;
    call(lab, host, "RuntimeService/StartContainer", &[&field(1, &[&id])]).map(drop).context("it does not start")
}
