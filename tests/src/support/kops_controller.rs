//! A stand-in for kops-controller's `/bootstrap` and its IPAM on metal, after the behaviour of its source.
//!
//! It shares nothing with the client but the TLS library. OpenSSL checks the token, and kubectl reads the cluster with
//! kops-controller's own ServiceAccount.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use billet_qemu::control_plane::KOPS_CLUSTER;
use billet_qemu::pki::{self, Authority, Subject};
use billet_qemu::{output, system_command, wait_for};
use data_encoding::BASE64;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Site;

const HOUR: Duration = Duration::from_secs(3600);

/// What a scenario may change while it runs.
pub struct Settings {
    /// The node config of each instance group.
    pub groups: Value,
    /// How far its clock is ahead.
    pub ahead: Duration,
    pub lifetime: Duration,
    /// How long a node config takes. The real one plans a whole `kops update` for each.
    pub delay: Duration,
    /// It cannot if the host of its assets is out of reach.
    pub can_build_config: bool,
    /// Whether it copies each Host's pod ranges to its Node, as it does in an IPv6-only cluster.
    pub ipam: bool,
    /// How often it has issued certificates.
    pub issued: u32,
}

/// It stops when this is dropped.
pub struct KopsController {
    shared: Arc<Shared>,
    _stop: oneshot::Sender<()>,
}

struct Shared {
    settings: Mutex<Settings>,
    authority: Arc<Authority>,
    kubectl: PathBuf,
    kubeconfig: String,
    folder: PathBuf,
    /// Whether its cache of Hosts has filled.
    has_synced: AtomicBool,
    /// Held while OpenSSL's files are in use.
    verifying: Mutex<()>,
}

type Answer = Result<Value, (u16, String)>;

impl KopsController {
    pub fn start(site: &mut Site, groups: Value) -> Result<Self> {
        site.kubectl(&["create", "serviceaccount", "-n", "kube-system", "kops-controller"])?;
        let shared = Arc::new(Shared {
            settings: Settings {
                groups,
                ahead: Duration::ZERO,
                lifetime: 455 * 24 * HOUR,
                delay: Duration::ZERO,
                can_build_config: true,
                ipam: false,
                issued: 0,
            }
            .into(),
            authority: site.cluster.authorities()?.trusted[0].clone(),
            kubectl: site.cluster.kubectl().get_program().into(),
            kubeconfig: site.cluster.kubeconfig_for_account("kube-system", "kops-controller")?,
            folder: site.lab.path(""),
            has_synced: AtomicBool::new(false),
            verifying: Mutex::new(()),
        });
        let ((private, public), now) = (pki::rsa_key()?, SystemTime::now());
        let names = [&*format!("kops-controller.internal.{KOPS_CLUSTER}")];
        let own = Subject {
            user: "kops-controller",
            group: None,
            names: &names,
            is_server: true,
            validity: now..now + 24 * HOUR,
        };
        let chain = vec![CertificateDer::from_pem_slice(shared.authority.certify(&public, own)?.as_bytes())?];
        let tls = ServerConfig::builder_with_provider(billet_wire::tls::provider().into());
        let tls = tls.with_safe_default_protocol_versions()?.with_no_client_auth();
        let acceptor = TlsAcceptor::from(Arc::new(
            tls.with_single_cert(chain, PrivateKeyDer::from_pem_slice(private.as_bytes())?)?,
        ));

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(tokio::net::TcpListener::bind("[::]:3988"))?;
        let (served, (stop, stopped)) = (shared.clone(), oneshot::channel());
        let serve = async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, shared) = (acceptor.clone(), served.clone());
                tokio::spawn(async move {
                    let stream = hyper_util::rt::TokioIo::new(acceptor.accept(stream).await.ok()?);
                    let handler = hyper::service::service_fn(|request| shared.clone().handle(request));
                    hyper::server::conn::http1::Builder::new().serve_connection(stream, handler).await.ok()
                });
            }
        };
        let watcher = shared.clone();
        let assign = async move {
            loop {
                let shared = watcher.clone();
                // The real one tries again after a failure too.
                let _ = tokio::task::spawn_blocking(move || shared.assign_pod_ranges()).await;
                tokio::time::sleep(Duration::from_secs(3)).await;
            }
        };
        std::thread::spawn(move || {
            runtime.spawn(serve);
            runtime.spawn(assign);
            runtime.block_on(stopped)
        });
        Ok(Self { shared, _stop: stop })
    }

    pub fn settings(&self) -> MutexGuard<'_, Settings> {
        self.shared.settings()
    }
}

/// kOps gives its controller these rights itself.
pub fn let_it_read_nodes(site: &Site) -> Result<()> {
    site.kubectl(&super::words("create clusterrole kops-controller --verb=get,list,watch,patch --resource=nodes"))?;
    let binding = "create clusterrolebinding kops-controller --clusterrole=kops-controller --serviceaccount=kube-system:kops-controller";
    site.kubectl(&super::words(binding)).map(drop)
}

impl Shared {
    fn settings(&self) -> MutexGuard<'_, Settings> {
        self.settings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> SystemTime {
        SystemTime::now() + self.settings().ahead
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map(|all| all.to_bytes()).unwrap_or_default();
        let token = head.headers.get("authorization").and_then(|value| value.to_str().ok()).unwrap_or_default();
        let answer = if head.uri == "/bootstrap" {
            let (shared, token) = (self.clone(), token.to_owned());
            tokio::task::spawn_blocking(move || shared.bootstrap(&token, &body)).await.expect("no request panics")
        } else {
            Err((404, "404 page not found".into()))
        };
        let (status, text) = answer.map_or_else(|refusal| refusal, |value| (200, format!("{value}\n")));
        let response = Response::builder().status(status).header("date", httpdate::fmt_http_date(self.now()));
        Ok(response.body(text).expect("the head is valid"))
    }

    fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut kubectl = Command::new(&self.kubectl);
        kubectl
            .env("NO_PROXY", "*")
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.folder.join("kubectl"));
        output(kubectl.args(arguments))
    }

    fn get(&self, kind: &str, name: &str) -> Result<Value> {
        let json = self.kubectl(&["get", "-n", "kops-system", "--ignore-not-found", "-o", "json", kind, name])?;
        Ok(serde_json::from_str(&json).unwrap_or_default())
    }

    /// The real one reads Hosts from a cache. Without the right to fill that, a request waits and is not refused.
    fn wait_for_cache(&self) -> Result<()> {
        if !self.has_synced.load(Ordering::Relaxed) {
            let may = |verb| self.kubectl(&["auth", "can-i", verb, "hosts.kops.k8s.io", "--all-namespaces"]).is_ok();
            wait_for("the right to watch Hosts", 600, || Ok((may("list") && may("watch")).then_some(())))?;
            self.has_synced.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    fn assign_pod_ranges(&self) -> Result<()> {
        if !self.settings().ipam {
            return Ok(());
        }
        let nodes: Value = serde_json::from_str(&self.kubectl(&["get", "nodes", "-o", "json"])?)?;
        for node in nodes["items"].as_array().into_iter().flatten().filter(|node| node["spec"]["podCIDRs"].is_null()) {
            let name = node["metadata"]["name"].as_str().context("a Node has no name")?;
            let ranges = self.get("host", name)?["spec"]["podCIDRs"].clone();
            if ranges[0].is_string() {
                let patch = json!({ "spec": { "podCIDR": ranges[0], "podCIDRs": ranges } });
                self.kubectl(&["patch", "node", name, "-p", &patch.to_string()])?;
            }
        }
        Ok(())
    }

    /// Returns the Host.
    fn verify(&self, token: &str, body: &[u8]) -> Result<Value> {
        let bytes =
            |value: &Value| anyhow::Ok(BASE64.decode(value.as_str().context("a field is missing")?.as_bytes())?);
        let envelope: Value = serde_json::from_slice(&bytes(&json!(token.strip_prefix("x-pki-tpm ")))?)?;
        let data = bytes(&envelope["data"])?;
        let claims: Value = serde_json::from_slice(&data)?;
        ensure!(claims["audience"] == "kops.k8s.io/node-bootstrap", "the audience is wrong");
        let signed_at = claims["timestamp"].as_u64().context("there is no timestamp")?;
        ensure!(signed_at.abs_diff(self.now().duration_since(UNIX_EPOCH)?.as_secs()) <= 300, "the time is wrong");
        self.wait_for_cache()?;
        let host = self.get("host", claims["instance"].as_str().context("there is no instance")?)?;
        ensure!(host["spec"]["instanceGroup"].as_str().is_some_and(|name| !name.is_empty()), "there is no group");

        let key = host["spec"]["publicKey"].as_str().context("there is no key")?;
        let _files = self.verifying.lock().unwrap_or_else(PoisonError::into_inner);
        for (name, contents) in
            [("body", body), ("data", &data), ("key", key.as_bytes()), ("signature", &bytes(&envelope["signature"])?)]
        {
            std::fs::write(self.folder.join(format!("token-{name}")), contents)?;
        }
        let openssl = |words: &str| {
            output(system_command("openssl", "openssl")?.current_dir(&self.folder).args(words.split(' ')))
        };
        openssl("dgst -sha256 -binary -out token-hash token-body")?;
        ensure!(std::fs::read(self.folder.join("token-hash"))? == bytes(&claims["requestHash"])?, "the hash is wrong");
        openssl("ec -pubin -in token-key -noout")?;
        openssl("dgst -sha256 -verify token-key -signature token-signature token-data")?;
        Ok(host)
    }

    fn bootstrap(&self, token: &str, body: &[u8]) -> Answer {
        let refuse = |status: u16, text: &str| (status, text.to_owned());
        let host = self.verify(token, body).map_err(|_| refuse(403, "failed to verify token"))?;
        let name = host["metadata"]["name"].as_str().unwrap_or_default();
        if super::is_ready(&self.get("node", name).map_err(|_| refuse(500, "internal error"))?) {
            return Err(refuse(409, "node already registered"));
        }
        let request: Value = serde_json::from_slice(body).map_err(|_| refuse(400, "failed to decode"))?;
        if request["apiVersion"] != "bootstrap.kops.k8s.io/v1alpha1" {
            return Err(refuse(400, "unexpected APIVersion"));
        }
        let config = self.settings().groups[host["spec"]["instanceGroup"].as_str().unwrap_or_default()].clone();
        let mut answer = json!({});
        if request["includeNodeConfig"] == true {
            let delay = self.settings().delay;
            std::thread::sleep(delay);
            if !config.is_object() || !self.settings().can_build_config {
                return Err(refuse(400, "failed to build node config"));
            }
            answer["nodeConfig"]["nodeupConfig"] = config.to_string().into();
        }
        for (kind, key) in request["certs"].as_object().into_iter().flatten() {
            let issued = self.issue(kind, key.as_str().unwrap_or_default(), name, &config);
            answer["Certs"][kind] = issued.map_err(|error| (400, format!("failed to issue {kind:?}: {error}")))?.into();
        }
        self.settings().issued += u32::from(answer.get("Certs").is_some());
        Ok(answer)
    }

    fn issue(&self, kind: &str, key: &str, name: &str, config: &Value) -> Result<String> {
        ensure!(key.starts_with("-----BEGIN RSA PUBLIC KEY-----"), "unexpected key type");
        let node = format!("system:node:{name}");
        let (user, group) = match kind {
            "kubelet" => (&*node, Some("system:nodes")),
            "kubelet-server" => (name, None),
            "kube-proxy" if config["KubeProxy"].is_object() => ("system:kube-proxy", None),
            _ => anyhow::bail!("key name not enabled"),
        };
        let now = self.now();
        let validity = now - 48 * HOUR..now + self.settings().lifetime;
        let subject = Subject { user, group, names: &[], is_server: kind == "kubelet-server", validity };
        self.authority.certify(&key.replace("RSA PUBLIC", "PUBLIC"), subject)
    }
}
