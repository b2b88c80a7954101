//! The servers that a site may have beside dnsmasq, and its firewall.

use anyhow::{Context, Result};
use billet_qemu::network::{BRIDGE, IPV4, IPV6};
use billet_qemu::{Process, output, wait_for};
use serde_json::{Value, json};

use super::Site;

pub const PREFIX: &str = "2001:db8:0:1::/64";
pub const PROXY_PORT: u16 = 3128;

impl Site<'_> {
    pub fn chrony(&self) -> Result<Process> {
        billet_lab::tools::chrony(&self.kit.tools, self.lab)
    }

    /// Advertises the lab's prefix and resolver every few seconds, with further `settings` for the interface.
    pub fn radvd(&self, settings: &str) -> Result<Process> {
        let text = format!(
            "interface {BRIDGE} {{ AdvSendAdvert on; MinRtrAdvInterval 3; MaxRtrAdvInterval 8; {settings}\n\
             prefix {PREFIX} {{}}; RDNSS {IPV6} {{ AdvRDNSSLifetime 600; FlushRDNSS off; }}; }};"
        );
        let mut command = self.kit.tools.command("radvd", "radvd")?;
        command.args([
            "--nodaemon",
            "--logmethod=stderr",
            "--config",
            &self.lab.write("radvd.conf", text)?,
            "--pidfile",
        ]);
        command.arg(self.lab.path("radvd.pid"));
        self.until_it_says("radvd", command, "started")
    }

    /// Starts Kea's DHCPv4 server on the lab's subnet. Its leases outlast a restart.
    pub fn kea4(&self, mut subnet: Value) -> Result<Process> {
        subnet["subnet"] = json!("192.0.2.0/24");
        subnet["pools"] = json!([{ "pool": "192.0.2.100 - 192.0.2.199" }]);
        self.kea(4, json!({ "interfaces-config": { "interfaces": [format!("{BRIDGE}/{IPV4}")] } }), subnet)
    }

    pub fn kea6(&self, mut subnet: Value) -> Result<Process> {
        (subnet["subnet"], subnet["interface"]) = (json!(PREFIX), json!(BRIDGE));
        self.kea(
            6,
            json!({ "interfaces-config": { "interfaces": [BRIDGE] }, "server-id": { "type": "LL", "persist": false } }),
            subnet,
        )
    }

    fn kea(&self, family: u8, mut settings: Value, mut subnet: Value) -> Result<Process> {
        let name = format!("kea-dhcp{family}");
        subnet["id"] = json!(1);
        settings[format!("subnet{family}")] = json!([subnet]);
        settings["lease-database"] = json!({ "type": "memfile", "lfc-interval": 0 });
        settings["loggers"] = json!([{ "name": name, "severity": "INFO", "output-options": [{ "output": "stdout" }] }]);
        let mut command = self.kit.tools.command(&name, &name)?;
        command.args([
            "-c",
            &self.lab.write(&format!("{name}.json"), json!({ format!("Dhcp{family}"): settings }).to_string())?,
        ]);
        let folder = self.lab.path("").components().collect::<std::path::PathBuf>();
        command.envs(["KEA_PIDFILE_DIR", "KEA_LOCKFILE_DIR", "KEA_DHCP_DATA_DIR"].map(|variable| (variable, &folder)));
        self.until_it_says(&name, command, "_STARTED")
    }

    /// Starts an HTTP proxy that asks for a login.
    pub fn proxy(&self, user: &str, password: &str) -> Result<Process> {
        let text = format!("Port {PROXY_PORT}\nTimeout 600\nLogLevel Info\nBasicAuth {user} {password}\n");
        let mut command = self.kit.tools.command("tinyproxy", "tinyproxy")?;
        command.args(["-d", "-c", &self.lab.write("tinyproxy.conf", text)?]);
        self.until_it_says("tinyproxy", command, "Accepting connections")
    }

    /// Runs nftables commands in the lab.
    pub fn nft(&self, script: &str) -> Result<String> {
        output(
            self.kit
                .tools
                .command("nftables", "nft")?
                .args(["-f", &self.lab.write("rules.nft", format!("{script}\n"))?]),
        )
    }

    /// The `packets` or `bytes` of an nftables counter, given as its family, table and name.
    pub fn counted(&self, counter: &str, unit: &str) -> Result<u64> {
        let listing = self.nft(&format!("list counter {counter}"))?;
        Ok(listing.split_whitespace().skip_while(|word| *word != unit).nth(1).context("no count")?.parse()?)
    }

    pub fn until_it_says(&self, name: &str, command: std::process::Command, text: &str) -> Result<Process> {
        let earlier = std::fs::read(self.lab.path(&format!("{name}.log"))).map_or(0, |log| log.len());
        let process = self.lab.spawn(name, command)?;
        wait_for(name, 120, || process.check().map(|()| process.log()[earlier..].find(text)))?;
        Ok(process)
    }
}
