//! Finds and reads kubeconfigs as kubectl does, where the client library by itself would not.

mod keys;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use billet_api::config::Endpoint;
use kube::client::AuthError;
use kube::config::{AuthInfo, Kubeconfig};
use kube::{Client, Config};
use secrecy::ExposeSecret;
use serde::Deserialize;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

/// The extension of a kubeconfig's cluster whose `servers` say where this machine reaches `billet serve`.
pub const EXTENSION: &str = "billet.dev";

/// A cluster and the way to it. Nothing has been sent or run yet.
pub struct Target {
    pub(crate) config: Config,
    pub(crate) name: String,
    pub(crate) servers: Vec<Endpoint>,
}

impl Target {
    /// From `explicit`, else KUBECONFIG, else `~/.kube/config`, else the ServiceAccount of the pod that this runs in.
    pub fn find(explicit: Option<&Path>, context: Option<&str>) -> Result<Option<Self>> {
        let paths = explicit.map_or_else(usual_paths, |path| vec![path.into()]);
        let mut merged = Kubeconfig::default();
        for path in &paths {
            let file = Kubeconfig::read_from(path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
            // The first file to set a value wins.
            merged = merged.merge(tidy(file)).with_context(|| path.display().to_string())?;
        }
        if let Some(context) = context {
            merged.current_context = Some(context.into());
        }
        if merged.current_context.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            let config = Config::incluster()?;
            return Ok(Some(Self { name: config.cluster_url.to_string(), config, servers: Vec::new() }));
        }
        if paths.is_empty() || (explicit.is_none() && merged.contexts.is_empty()) {
            return Ok(None);
        }
        let files = billet_api::text::list(paths.iter().map(|path| path.display()));
        Self::of(merged).map(Some).with_context(|| format!("the kubeconfig {files} is unusable"))
    }

    pub(crate) fn from_text(text: &str) -> Result<Self> {
        Self::of(Kubeconfig::from_yaml(text)?)
    }

    fn of(file: Kubeconfig) -> Result<Self> {
        let Some(context) = file.current_context.clone() else { bail!("it has no current-context; give --context") };
        let chosen = file.contexts.iter().find(|named| named.name == context).and_then(|named| named.context.as_ref());
        let cluster = file.clusters.iter().find(|named| chosen.is_some_and(|chosen| chosen.cluster == named.name));
        let has_own_proxy = cluster.and_then(|named| named.cluster.as_ref()?.proxy_url.as_ref()).is_some();
        let mut extensions =
            cluster.and_then(|named| named.cluster.as_ref()?.extensions.as_ref()).into_iter().flatten();
        let servers =
            extensions.find(|named| named.name == EXTENSION).map(|named| Vec::deserialize(&named.extension["servers"]));
        let servers = servers
            .transpose()
            .with_context(|| format!("the `servers` of its extension {EXTENSION}"))?
            .unwrap_or_default();
        let mut config = Config::try_from(file)?;
        if !has_own_proxy {
            config.proxy_url = config.proxy_url.and_then(|proxy| proxy_from_environment(&proxy, &config.cluster_url));
        }
        read_token_file(&mut config.auth_info);
        let name = format!("{context} ({})", config.cluster_url.to_string().trim_end_matches('/'));
        Ok(Self { config, name: billet_api::text::plain(&name), servers })
    }

    /// Its context and its address.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether its API server must have a certificate from this authority, which is given in PEM.
    pub fn has_authority(&self, pem: &str) -> bool {
        let trusted = self.config.root_cert.as_deref().unwrap_or_default();
        CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().any(|one| trusted.iter().any(|der| *der == *one))
    }
}

/// Files that do not exist are passed over.
fn usual_paths() -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = match std::env::var_os("KUBECONFIG") {
        Some(list) if !list.is_empty() => std::env::split_paths(&list).collect(),
        _ => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    paths.retain(|path| path.exists());
    paths
}

/// For kubectl an empty value is no value, and base64 may be wrapped over lines.
fn tidy(mut file: Kubeconfig) -> Kubeconfig {
    let unset_if_empty = |value: &mut Option<String>| drop(value.take_if(|text| text.is_empty()));
    let unwrap = |base64: &str| Some(String::from_iter(base64.split_whitespace())).filter(|text| !text.is_empty());
    unset_if_empty(&mut file.current_context);
    for cluster in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        unset_if_empty(&mut cluster.proxy_url);
        unset_if_empty(&mut cluster.tls_server_name);
        cluster.certificate_authority_data = cluster.certificate_authority_data.as_deref().and_then(unwrap);
    }
    for user in file.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        user.token.take_if(|token| token.expose_secret().is_empty());
        user.client_certificate_data = user.client_certificate_data.as_deref().and_then(unwrap);
        user.client_key_data = user.client_key_data.take().and_then(|key| unwrap(key.expose_secret())).map(Into::into);
    }
    file
}

/// Go never sends loopback traffic to the proxy in HTTPS_PROXY, and takes one with no scheme for an HTTP proxy.
fn proxy_from_environment(proxy: &hyper::Uri, server: &hyper::Uri) -> Option<hyper::Uri> {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    if host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        return None;
    }
    match proxy.scheme() {
        Some(_) => Some(proxy.clone()),
        None => format!("http://{proxy}").parse().ok(),
    }
}

/// The library would put a token file's line break in the header. A file without one is left to it, to read anew.
fn read_token_file(user: &mut AuthInfo) {
    let Some(text) = user.token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok()) else { return };
    user.token = (text.trim() != text).then(|| text.trim().into());
}

pub(crate) fn client(config: Config) -> Result<Client> {
    keys::install_provider();
    let plugin = config.auth_info.exec.clone();
    Client::try_from(config).map_err(|error| match (error, plugin) {
        (kube::Error::Auth(AuthError::AuthExecStart(cause)), Some(plugin)) => {
            let hint = plugin.install_hint.map(|hint| format!("; {}", hint.trim())).unwrap_or_default();
            anyhow!(
                "cannot run the kubeconfig's credential plugin {}: {cause}{hint}",
                plugin.command.unwrap_or_default()
            )
        }
        (error, _) => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environments_proxy_is_used_as_go_uses_it() {
        for (proxy, server, expected) in [
            ("http://proxy:3128", "https://127.0.0.1:6443", None),
            ("http://proxy:3128", "https://127.8.0.1", None),
            ("http://proxy:3128", "https://[::1]:6443", None),
            ("http://proxy:3128", "https://LocalHost:6443", None),
            ("http://proxy:3128", "https://192.0.2.1:6443", Some("http://proxy:3128/")),
            ("proxy:3128", "https://api.example", Some("http://proxy:3128/")),
        ] {
            let chosen = proxy_from_environment(&proxy.parse().unwrap(), &server.parse().unwrap());
            assert_eq!(chosen.map(|proxy| proxy.to_string()).as_deref(), expected, "{server}");
        }
    }
}
