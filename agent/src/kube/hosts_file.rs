//! `/etc/hosts`: the config's static hosts, kOps's two names, and the node's own name, which kubelet would otherwise ask DNS for.

use std::convert::Infallible;

use anyhow::Result;

use super::Node;
use crate::files;

pub fn write(node: &Node) -> Result<()> {
    let mut text = String::from("127.0.0.1 localhost\n::1 localhost\n");
    if let Some(enrolment) = &*node.enrolment.borrow() {
        text.extend(node.node_ips.borrow().iter().map(|ip| format!("{ip} {}\n", enrolment.name)));
    }
    let config = node.site_config.borrow();
    for server in config.kops.api_server().into_iter().chain(config.kops.controller()) {
        text.extend(config.kops.addresses.iter().map(|ip| format!("{ip} {}\n", server.peer)));
    }
    for (name, addresses) in &config.network.hosts {
        text.extend(addresses.iter().map(|ip| format!("{ip} {name}\n")));
    }
    files::write("/etc/hosts", text, files::PUBLIC)
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let mut config = node.site_config.subscribe();
    loop {
        write(node)?;
        config.changed().await?;
    }
}
