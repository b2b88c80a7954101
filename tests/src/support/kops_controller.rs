//! A stand-in for kops-controller's `/bootstrap` on metal, after the behaviour of its source.
//!
//! It shares nothing with the client but the TLS library. OpenSSL checks the token, and kubectl reads the cluster with kops-controller's
//! own ServiceAccount.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use billet_qemu::control_plane::KOPS_CLUSTER;
use billet_qemu::pki::{self, Authority, Subject};
use billet_qemu::{output, system_command};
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
}

type Answer = Result<Value, (u16, String)>;

impl KopsController {
    pub fn start(site: &mut Site, groups: Value) -> Result<Self> {
        site.kubectl(&["create", "serviceaccount", "-n", "kube-system", "kops-controller"])?;
        let shared = Arc::new(Shared {
            settings: Settings { groups, ahead: Duration::ZERO, lifetime: 455 * 24 * HOUR, issued: 0 }.into(),
            authority: site.cluster.authorities()?.trusted[0].clone(),
            kubectl: site.cluster.kubectl().get_program().into(),
            kubeconfig: site.cluster.kubeconfig_for_account("kube-system", "kops-controller")?,
            folder: site.lab.path(""),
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
                    let handler = hyper::service::service_fn(|request| shared.handle(request));
                    hyper::server::conn::http1::Builder::new().serve_connection(stream, handler).await.ok()
                });
            }
        };
        std::thread::spawn(move || {
            runtime.spawn(serve);
            runtime.block_on(stopped)
        });
        Ok(Self { shared, _stop: stop })
    }

    pub fn settings(&self) -> MutexGuard<'_, Settings> {
        self.shared.settings()
    }
}

/// kOps gives its controller this right itself.
pub fn let_it_read_nodes(site: &Site) -> Result<()> {
    site.kubectl(&super::words("create clusterrole kops-controller --verb=get --resource=nodes"))?;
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

    async fn handle(&self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map(|all| all.to_bytes()).unwrap_or_default();
        let token = head.headers.get("authorization").and_then(|value| value.to_str().ok()).unwrap_or_default();
        let answer = if head.uri == "/bootstrap" {
            self.bootstrap(token, &body)
        } else {
            Err((404, "404 page not found".into()))
        };
        let (status, text) = answer.map_or_else(|refusal| refusal, |value| (200, format!("{value}\n")));
        let response = Response::builder().status(status).header("date", httpdate::fmt_http_date(self.now()));
        Ok(response.body(text).expect("the head is valid"))
    }

    fn get(&self, kind: &str, name: &str) -> Result<Value> {
        let mut kubectl = Command::new(&self.kubectl);
        kubectl
            .env("NO_PROXY", "*")
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.folder.join("kubectl"));
        let json = output(kubectl.args(["get", "-n", "kops-system", "--ignore-not-found", "-o", "json", kind, name]))?;
        Ok(serde_json::from_str(&json).unwrap_or_default())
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
        let host = self.get("host", claims["instance"].as_str().context("there is no instance")?)?;
        ensure!(host["spec"]["instanceGroup"].as_str().is_some_and(|name| !name.is_empty()), "there is no group");

        let key = host["spec"]["publicKey"].as_str().context("there is no key")?;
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
            config.as_object().ok_or_else(|| refuse(400, "failed to build node config"))?;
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
