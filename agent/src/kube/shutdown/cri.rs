//! The calls of the Container Runtime Interface that stopping a pod takes: gRPC on containerd's socket.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::Request;
use prost::Message;
use tokio::net::UnixStream;

use crate::probe::liveness::CONTAINERD_SOCKET;

/// How long the runtime has to answer, beyond the time that it is told to wait.
const PATIENCE: Duration = Duration::from_secs(10);
/// The same as containerd's own limit.
const MAX_ANSWER: usize = 16 << 20;
/// A gRPC message follows a byte that says whether it is compressed, and four for its length.
const PREFIX: usize = 5;
const RUNNING: i32 = 1;

// The messages have those fields of `runtime.v1` that are used, under its numbers.

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "9")]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct ListContainersResponse {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Container>,
}

#[derive(Message)]
struct StopContainerRequest {
    #[prost(string, tag = "1")]
    container_id: String,
    #[prost(uint32, tag = "2")]
    timeout: u32,
}

#[derive(Message)]
struct ExecSyncRequest {
    #[prost(string, tag = "1")]
    container_id: String,
    #[prost(string, repeated, tag = "2")]
    command: Vec<String>,
    #[prost(uint32, tag = "3")]
    timeout: u32,
}

#[derive(Message)]
struct ExecSyncResponse {
    #[prost(int32, tag = "3")]
    exit_code: i32,
}

#[derive(Message)]
struct PodSandboxStatusRequest {
    #[prost(string, tag = "1")]
    sandbox_id: String,
}

#[derive(Message)]
struct PodSandboxStatusResponse {
    #[prost(message, optional, tag = "1")]
    status: Option<PodSandboxStatus>,
}

#[derive(Message)]
struct PodSandboxStatus {
    #[prost(message, optional, tag = "5")]
    network: Option<PodSandboxNetworkStatus>,
}

#[derive(Message)]
struct PodSandboxNetworkStatus {
    #[prost(string, tag = "1")]
    ip: String,
}

impl Container {
    /// One of kubelet's labels, such as `pod.uid`.
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(&format!("io.kubernetes.{name}")).map_or("", String::as_str)
    }

    /// One of kubelet's annotations, such as `container.ports`.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(&format!("io.kubernetes.{name}")).map(String::as_str)
    }
}

pub async fn running_containers() -> Result<Vec<Container>> {
    let mut answer: ListContainersResponse = call("ListContainers", &(), 0).await?;
    answer.containers.retain(|container| container.state == RUNNING);
    Ok(answer.containers)
}

/// The runtime sends the container's own stop signal, and SIGKILL after so many seconds.
pub async fn stop(container: &Container, seconds: u32) -> Result<()> {
    call("StopContainer", &StopContainerRequest { container_id: container.id.clone(), timeout: seconds }, seconds).await
}

/// Returns the command's exit status.
pub async fn exec(container: &Container, command: Vec<String>, seconds: u32) -> Result<i32> {
    let request = ExecSyncRequest { container_id: container.id.clone(), command, timeout: seconds };
    let answer: ExecSyncResponse = call("ExecSync", &request, seconds).await?;
    Ok(answer.exit_code)
}

/// A pod on the host's network has none.
pub async fn pod_ip(container: &Container) -> Result<Option<String>> {
    let request = PodSandboxStatusRequest { sandbox_id: container.sandbox_id.clone() };
    let answer: PodSandboxStatusResponse = call("PodSandboxStatus", &request, 0).await?;
    Ok(answer.status.and_then(|status| status.network).map(|network| network.ip).filter(|ip| !ip.is_empty()))
}

async fn call<T: Message + Default>(method: &str, request: &impl Message, seconds: u32) -> Result<T> {
    let deadline = PATIENCE + Duration::from_secs(seconds.into());
    let answer = tokio::time::timeout(deadline, exchange(method, request.encode_to_vec())).await;
    let answer = answer.context("containerd does not answer")?.context("containerd")?;
    Ok(T::decode(answer.get(PREFIX..).context("containerd's answer is cut short")?)?)
}

async fn exchange(method: &str, message: Vec<u8>) -> Result<Vec<u8>> {
    let (sender, connection) = h2::client::handshake(UnixStream::connect(CONTAINERD_SOCKET).await?).await?;
    tokio::spawn(connection);
    let request = Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let mut sender = sender.ready().await?;
    let (response, mut stream) = sender.send_request(request, false)?;
    let mut framed = vec![0];
    framed.extend(u32::try_from(message.len())?.to_be_bytes());
    framed.extend(message);
    stream.send_data(framed.into(), true)?;

    let (head, mut body) = response.await?.into_parts();
    let mut answer = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        ensure!(answer.len() < MAX_ANSWER, "its answer is longer than {} MiB", MAX_ANSWER >> 20);
        body.flow_control().release_capacity(chunk.len())?;
        answer.extend_from_slice(&chunk);
    }
    // A call that fails at once has its status among the headers.
    let trailers = body.trailers().await?.unwrap_or(head.headers);
    let field = |name: &str| trailers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    ensure!(field("grpc-status") == "0", "{}", field("grpc-message"));
    Ok(answer)
}
