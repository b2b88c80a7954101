//! Asks containerd, kubelet and kube-proxy whether they work.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use billet_api::config::Config;
use billet_api::ops::ServiceState;
use billet_wire::web;
use serde_json::Value;
use tokio::net::UnixStream;

pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const CONTAINERD: &str = "containerd";
pub const KUBELET: &str = "kubelet";
pub const KUBE_PROXY: &str = "kube-proxy";
pub const SERVICES: [&str; 3] = [CONTAINERD, KUBELET, KUBE_PROXY];
/// How long a service must run to count as working. kubelet passes its health check before some of its fatal errors.
pub const STEADY: Duration = Duration::from_secs(30);

const KUBELET_PORT: u16 = 10248;
const KUBE_PROXY_PORT: u16 = 10256;
const DEADLINE: Duration = Duration::from_secs(8);

/// The error is a phrase that follows the service's name.
pub async fn check(state: &ServiceState, config: &Config) -> Result<(), String> {
    if state.pid.is_none() {
        return Err("is not running".into());
    }
    let ask = async {
        if state.name == CONTAINERD {
            return UnixStream::connect(CONTAINERD_SOCKET).await.map(drop).map_err(|error| error.to_string());
        }
        let Some(url) = health_url(&state.name, config) else { return Ok(()) };
        web::get(&url, web::WHOLE, None).await.map(drop).map_err(|error| error.to_string())
    };
    let answer = tokio::time::timeout(DEADLINE, ask).await.unwrap_or(Err("no answer".into()));
    answer.map_err(|cause| format!("does not pass its health check: {cause}"))
}

/// Whether a container, named as in a pod's status, has been started in this boot and has not ended.
pub fn is_container_running(id: &str) -> bool {
    let bundle = |id| format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}");
    id.strip_prefix("containerd://").is_some_and(|id| std::path::Path::new(&bundle(id)).exists())
}

/// `None` if the service has no such address, as when `healthzPort` is 0.
fn health_url(service: &str, config: &Config) -> Option<String> {
    let (fields, port, path) = match service {
        KUBELET => {
            let port = config.kubelet.get("healthzPort").map_or(Some(KUBELET_PORT.into()), Value::as_u64)?;
            (&config.kubelet, u16::try_from(port).ok().filter(|port| *port != 0)?, "healthz")
        }
        // Its /healthz also fails while an autoscaler is removing the Node.
        KUBE_PROXY => (&config.kube_proxy, KUBE_PROXY_PORT, "livez"),
        _ => return None,
    };
    let mut address = match fields.get("healthzBindAddress").and_then(Value::as_str) {
        None | Some("") => SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
        Some(text) => text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, port))).ok()?,
    };
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    Some(format!("http://{address}/{path}"))
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    fn config(body: &str) -> Config {
        Source::parse("f", format!("version = 1\n{body}").as_bytes()).unwrap().config().clone()
    }

    #[test]
    fn each_service_is_asked_where_its_settings_have_it_listen() {
        for (service, body, url) in [
            (KUBELET, "", Some("http://127.0.0.1:10248/healthz")),
            (KUBELET, "kubelet = { healthzPort = 9, healthzBindAddress = '::' }", Some("http://[::1]:9/healthz")),
            (KUBELET, "kubelet.healthzPort = 0", None),
            (KUBE_PROXY, "kubelet.healthzPort = 0", Some("http://127.0.0.1:10256/livez")),
            (KUBE_PROXY, "kube_proxy.healthzBindAddress = '0.0.0.0:9'", Some("http://127.0.0.1:9/livez")),
            (KUBE_PROXY, "kube_proxy.healthzBindAddress = '192.0.2.9'", Some("http://192.0.2.9:10256/livez")),
        ] {
            assert_eq!(health_url(service, &config(body)).as_deref(), url, "{body}");
        }
    }

    #[tokio::test]
    async fn a_service_works_only_if_it_runs_and_answers_with_success() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = config(&format!("kubelet.healthzPort = {}", listener.local_addr().unwrap().port()));
        let state = ServiceState { name: KUBELET.into(), pid: Some(9), ..ServiceState::default() };
        for (status, is_well) in [("200 OK", true), ("500 Internal Server Error", false)] {
            let answer = async {
                let (mut stream, _) = listener.accept().await.unwrap();
                assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
                stream.write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.unwrap();
            };
            let (health, ()) = tokio::join!(check(&state, &config), answer);
            assert_eq!(health.is_ok(), is_well, "{health:?}");
        }
        assert_eq!(check(&ServiceState { pid: None, ..state }, &config).await, Err("is not running".into()));
    }
}
