//! Brings up the network, finds the netboot folder, and fetches from it. It never gives up.

use std::time::Duration;

use anyhow::Result;
use billet_api::config::{Config, Mac};
use billet_api::identity::statement::Nic;
use billet_api::net::netboot::{self, HOSTS, SITE_CONFIG, URL_ARGUMENT};
use billet_api::release::{CONFIG_FILE, Medium};
use billet_sys::boot::{LIVE_ROOT, Live, Source};
use billet_sys::files;

use super::{http, probe};
use crate::config::local;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::network::View;
use crate::model::supervise::supervise;
use crate::model::{medium, status};
use crate::net;

const COMPONENT: &str = "netboot";

pub async fn load(medium: Medium) -> Live {
    let sources = local::early(std::fs::read(format!("/{CONFIG_FILE}")).ok().as_deref());
    if !sources.faults.is_empty() {
        status::problem("config", sources.faults.join("; "));
    }
    let config = sources.config();
    let named = named_folders(&config, &files::attribute("/proc/cmdline"));
    let network = net::Network {
        config: Input::fixed(EffectiveConfig { config, ..EffectiveConfig::default() }),
        pod_routes: Input::fixed(None),
        node_ips: Input::fixed(Vec::new()),
        floating: Input::fixed(None),
        leases: Output::default(),
        view: Output::default(),
    };
    let views = network.view.input();
    tokio::select! {
        never = supervise("network", async || net::run(&network).await) => match never {},
        live = fetch(medium, &named, &views) => live,
    }
}

/// The config's folder, and the one that the iPXE script was loaded from.
fn named_folders(config: &Config, command_line: &str) -> Vec<String> {
    let given = command_line.split(' ').filter_map(|word| word.strip_prefix(URL_ARGUMENT)).map(String::from);
    config.netboot.url.iter().map(ToString::to_string).chain(given).filter_map(|url| netboot::folder_of(&url)).collect()
}

/// It doubles with each round that brings nothing, up to a limit.
fn pause(barren: u32) -> Duration {
    Duration::from_millis(250 << barren.min(6))
}

async fn fetch(medium: Medium, named: &[String], views: &Input<View>) -> Live {
    let fetched = || std::fs::metadata(LIVE_ROOT).map_or(0, |file| file.len());
    let (mut barren, mut furthest) = (0, 0);
    status::waiting(COMPONENT, "waiting for an address");
    loop {
        let view = views.wait_for(View::is_online).await;
        let mut faults = Vec::new();
        // DHCP is asked only when nothing else has led to the root.
        for asking in [false, true] {
            for folder in if asking { probe::ask(&view).await } else { named.into() } {
                status::fine("root", format!("fetching {} MB from {folder}", medium.root.size / 1_000_000));
                let source = Source::Folder(folder.clone());
                let attempt = async {
                    medium::complete(&source, &medium.root, LIVE_ROOT).await?;
                    // More ports may have come up meanwhile.
                    let nics = views.get().nics.clone();
                    configs(&folder, &nics).await
                };
                match attempt.await {
                    Ok(configs) => return Live { medium, source, configs },
                    Err(error) => faults.push(format!("{error:#}")),
                }
            }
        }
        match &faults[..] {
            [] if barren < 2 => {}
            [] => status::waiting(COMPONENT, "no DHCP server names an http:// boot file, and netboot.url is not set"),
            _ => status::problem(
                COMPONENT,
                format!("{}; trying again, with {} MB here", faults.join("; "), fetched() / 1_000_000),
            ),
        }
        barren = if fetched() > furthest { 0 } else { barren + 1 };
        furthest = furthest.max(fetched());
        tokio::time::sleep(pause(barren)).await;
    }
}

async fn configs(folder: &str, nics: &[Nic]) -> Result<Vec<(String, Vec<u8>)>> {
    let mut macs: Vec<Mac> = nics.iter().filter_map(|nic| nic.mac.parse().ok()).collect();
    macs.sort();
    macs.dedup();
    let own = macs.into_iter().map(|mac| format!("{HOSTS}/{}.toml", netboot::dashed(mac)));
    let mut found = Vec::new();
    for name in [SITE_CONFIG.to_owned()].into_iter().chain(own) {
        found.extend(http::small(&format!("{folder}{name}")).await?.map(|bytes| (name, bytes)));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_http_folders_count_and_the_config_comes_first() {
        let source = billet_api::config::Source::parse("", b"version = 1\nnetboot.url = 'http://a.test/b'").unwrap();
        let line = "BOOTURL= BOOTURL=tftp://192.0.2.1/ BOOTURL=http://[2001:db8::1]:8480/m/boot.ipxe quiet";
        assert_eq!(named_folders(source.config(), line), ["http://a.test/b/", "http://[2001:db8::1]:8480/m/"]);
    }

    #[test]
    fn pxe_3_pauses_are_capped() {
        assert_eq!([0, 1, 6, u32::MAX].map(|barren| pause(barren).as_millis()), [250, 500, 16_000, 16_000]);
    }
}
