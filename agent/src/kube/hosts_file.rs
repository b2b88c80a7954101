//! `/etc/hosts`: the config's static hosts, kOps's two names, and the node's own name, which kubelet would otherwise
//! ask DNS for.

use std::convert::Infallible;
use std::net::IpAddr;

use anyhow::Result;
use billet_sys::files;

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;

pub fn write(effective: &EffectiveConfig, node_ips: &[IpAddr]) -> Result<()> {
    let mut text = String::from("127.0.0.1 localhost\n::1 localhost\n");
    if let Some(enrolment) = &effective.enrolment {
        text.extend(node_ips.iter().map(|ip| format!("{ip} {}\n", enrolment.name)));
    }
    let config = &effective.config;
    for server in config.kops.api_server().into_iter().chain(config.kops.controller()) {
        text.extend(config.kops.addresses.iter().map(|ip| format!("{ip} {}\n", server.peer)));
    }
    for (name, addresses) in &config.network.hosts {
        text.extend(addresses.iter().map(|ip| format!("{ip} {name}\n")));
    }
    files::write("/etc/hosts", text, files::PUBLIC)
}

pub async fn run(mut config: Input<EffectiveConfig>, node_ips: &Input<Vec<IpAddr>>) -> Result<Infallible> {
    loop {
        write(&config.latest(), &node_ips.get())?;
        config.changed().await;
    }
}
