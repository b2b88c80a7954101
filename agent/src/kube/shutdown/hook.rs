//! A container's `preStop` hook. kubelet leaves it in the container's annotations, so it needs no API server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_init::workloads::Pod;
use serde::Deserialize;

use super::cri::{self, Container};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Handler {
    exec: Option<Exec>,
    http_get: Option<HttpGet>,
    sleep: Option<Sleep>,
}

#[derive(Deserialize)]
struct Exec {
    command: Vec<String>,
}

#[derive(Deserialize)]
struct Sleep {
    seconds: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HttpGet {
    port: Port,
    host: Option<String>,
    #[serde(default)]
    path: String,
    #[serde(default)]
    scheme: String,
    #[serde(default)]
    http_headers: Vec<Header>,
}

#[derive(Deserialize)]
struct Header {
    name: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Port {
    Number(u16),
    Name(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    container_port: u16,
}

impl HttpGet {
    /// `ports` are the container's, in JSON.
    fn url(&self, pod_ip: &str, ports: &str) -> Result<String> {
        let port = match &self.port {
            Port::Number(number) => *number,
            Port::Name(name) => {
                let ports: Vec<ContainerPort> = serde_json::from_str(ports)?;
                let named = ports.into_iter().find(|port| port.name.as_ref() == Some(name));
                named.with_context(|| format!("the container has no port {name}"))?.container_port
            }
        };
        let scheme = if self.scheme == "HTTPS" { "https" } else { "http" };
        let host = self.host.as_deref().unwrap_or(pod_ip);
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        Ok(format!("{scheme}://{host}:{port}/{}", self.path.strip_prefix('/').unwrap_or(&self.path)))
    }
}

/// Runs the hook, if there is one. The runtime ends a command after so many seconds.
pub async fn pre_stop(pod: &Pod, container: &Container, seconds: u32) -> Result<()> {
    let Some(json) = container.annotation("container.preStopHandler") else { return Ok(()) };
    let handler: Handler = serde_json::from_str(json)?;
    if let Some(Exec { command }) = handler.exec {
        let status = cri::exec(container, command, seconds).await?;
        ensure!(status == 0, "it exited with status {status}");
    } else if let Some(get) = handler.http_get {
        let ip = cri::pod_ip(container).await?.unwrap_or_else(|| pod.host_ip.clone());
        let url = get.url(&ip, container.annotation("container.ports").unwrap_or("[]"))?;
        let headers: Vec<(&str, &str)> = get.http_headers.iter().map(|one| (&*one.name, &*one.value)).collect();
        billet_wire::hook::get(&url, &headers).await?;
    } else if let Some(Sleep { seconds }) = handler.sleep {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_goes_where_kubelet_would_send_it() {
        let ports = r#"[{"containerPort":53,"protocol":"UDP"},{"name":"admin","containerPort":9901}]"#;
        for (json, ip, url) in [
            (r#"{"path":"/quit?now","port":80,"scheme":"HTTP"}"#, "10.0.0.2", Some("http://10.0.0.2:80/quit?now")),
            (r#"{"path":"quit","port":"admin","scheme":"HTTPS"}"#, "fd00::2", Some("https://[fd00::2]:9901/quit")),
            (r#"{"port":80,"host":"localhost"}"#, "10.0.0.2", Some("http://localhost:80/")),
            (r#"{"port":"web"}"#, "10.0.0.2", None),
        ] {
            let get: HttpGet = serde_json::from_str(json).unwrap();
            assert_eq!(get.url(ip, ports).ok().as_deref(), url, "{json}");
        }
    }
}
