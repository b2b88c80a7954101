//! The places that a release can come from. None is trusted.

use anyhow::{Context, Result};
use billet_api::config::{Certificates, Endpoint, Mirror};
use billet_api::update::Wanted;
use billet_wire::web::{self, Download, Span};
use billet_wire::{Client, LinkError};

use crate::node::{Node, enrol};

pub enum Source {
    Web(Mirror),
    /// With the connection, once there is one.
    Server(Endpoint, Option<Box<Client>>),
}

/// In the order in which they are tried.
pub fn all(node: &Node, wanted: &Wanted) -> Vec<Source> {
    let mirrors = node.site_config.borrow().update.mirrors.clone();
    let servers = enrol::servers(node).into_iter().filter(|_| wanted.url.is_none());
    let web = mirrors.into_iter().chain(wanted.url.clone()).map(Source::Web);
    web.chain(servers.map(|server| Source::Server(server, None))).collect()
}

/// Under the public authorities, and the site's.
pub async fn get(node: &Node, url: &str, span: Span) -> Result<Download, LinkError> {
    let bundle = std::fs::read_to_string("/etc/ssl/certs/ca-certificates.crt").ok();
    let public = bundle.and_then(|text| text.parse::<Certificates>().ok());
    let authorities = Certificates::join(&[public.as_ref(), node.site_config.borrow().trust.ca.as_ref()], &[]);
    web::get(url, span, authorities.as_ref()).await
}

impl Source {
    pub fn name(&self) -> String {
        match self {
            Self::Web(url) => url.to_string(),
            Self::Server(server, _) => server.to_string(),
        }
    }

    pub async fn open(&mut self, node: &Node, path: &str, span: Span) -> Result<Download> {
        let opened = match self {
            Self::Web(url) => get(node, &format!("{}/{path}", url.to_string().trim_end_matches('/')), span).await,
            Self::Server(_, Some(client)) => client.file(path, span).await,
            Self::Server(server, none) => {
                let client = Client::connect(server, node.key.signing(), &enrol::server_keys(node)).await?;
                none.insert(client.into()).file(path, span).await
            }
        };
        opened.with_context(|| path.to_owned())
    }

    /// To just past `limit`.
    pub async fn read(&mut self, node: &Node, path: &str, limit: usize) -> Result<Vec<u8>> {
        self.open(node, path, web::WHOLE).await?.take(limit + 1).await.with_context(|| path.to_owned())
    }
}
