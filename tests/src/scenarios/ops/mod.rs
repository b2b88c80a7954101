//! Running hosts from afar, and what they do by themselves.

pub mod conformance;
pub mod contract;
pub mod cuts;
pub mod endings;
pub mod faults;
pub mod fleet;
pub mod graceful;
pub mod hardware;
pub mod insight;
pub mod machine;
pub mod manage;
pub mod review;
pub mod storage;
pub mod upkeep;
pub mod volumes;

use anyhow::{Context, Result};
use billet_qemu::wait_for;
use serde_json::Value;

use crate::support::{Host, Site};

impl Site<'_> {
    /// What a `billet` command prints for `--json`, whatever its exit status.
    pub fn json(&self, arguments: &[&str]) -> Result<Value> {
        let output = self.command(arguments).arg("--json").output()?;
        serde_json::from_slice(&output.stdout).with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// Waits until `billet doctor` stops at this step for this cause; or, with no step, finds nothing.
    pub fn diagnosed(&self, host: &str, step: &str, cause: &str) -> Result<Value> {
        let mut last = Value::Null;
        let found = wait_for(&format!("`billet doctor` to say {step:?} and {cause:?}"), 240, || {
            last = self.json(&["doctor", host])?;
            let text = |key: &str| last["first"][key].as_str().unwrap_or_default();
            let is_said =
                text("step") == step && text("detail").contains(cause) && text("fix").is_empty() == step.is_empty();
            Ok(is_said.then(|| last.clone()))
        });
        found.with_context(|| format!("{last:#}"))
    }

    /// The same for a fault, which the console must name too.
    fn named(&self, host: &Host, step: &str, cause: &str) -> Result<()> {
        self.diagnosed(&host.name, step, cause)?;
        let is_said = |text: &str| {
            text.starts_with("billet: doctor: ") && text.contains(&format!(" {step}: ")) && text.contains(cause)
        };
        wait_for(&format!("{cause:?} on the console"), 240, || {
            Ok(host.vm.console().into_iter().find(|line| is_said(&line.text)))
        })?;
        host.vm.forget();
        Ok(())
    }

    /// Waits for an Event from the agent.
    pub(super) fn agent_event(&self, reason: &str, text: &str) -> Result<()> {
        let selector = format!("--field-selector=source=billet-agent,reason={reason}");
        wait_for(&format!("an Event {reason} with {text:?}"), 120, || {
            Ok(self.kubectl(&["get", "events", &selector])?.contains(text).then_some(()))
        })
    }

    /// Makes a ServiceAccount with one of Billet's roles, and returns its kubeconfig.
    pub fn account(&self, name: &str, role: &str) -> Result<String> {
        self.kubectl(&["create", "serviceaccount", name])?;
        let (role, account) = (format!("--clusterrole={role}"), format!("--serviceaccount=default:{name}"));
        self.kubectl(&["create", "clusterrolebinding", name, &role, &account])?;
        self.cluster.kubeconfig_for_account("default", name)
    }

    /// Drops what hosts send to a port of the lab, until the next call. With no port, nothing is dropped.
    pub fn block(&self, port: Option<u16>) -> Result<()> {
        let rule = port.map(|port| format!("iifname lab0 meta l4proto {{ tcp, udp }} th dport {port} drop;"));
        let chain = format!("chain input {{ type filter hook input priority 0; {} }}", rule.unwrap_or_default());
        self.nft(&format!("flush ruleset\ntable inet lab {{\n{chain}\n}}")).map(drop)
    }
}
