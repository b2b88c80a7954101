//! The agent's metrics. They hold numbers and the names of parts, and no serial number, address or message.

use std::convert::Infallible;
use std::net::Ipv6Addr;
use std::time::Duration;

use anyhow::Result;
use billet_api::identity::record::PORT;
use billet_api::ops::health::Health;
use billet_api::ops::metrics::{MEDIA_TYPE, Page};
use billet_api::ops::{Finding, Level, ServiceState, Verdict};
use billet_init::services;
use billet_sys::{files, uptime};
use billet_wire::Document;

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;
use crate::model::status;
use crate::storage;

#[derive(Clone)]
pub struct Sources {
    pub version: String,
    pub release: String,
    pub config: Input<EffectiveConfig>,
    pub findings: Input<Vec<Finding>>,
    pub health: Input<Health>,
}

/// Serves the metrics to anyone, and with them the record for as long as it is public.
pub async fn serve(metrics: Sources, record: Input<Option<String>>) -> Result<Infallible> {
    let find = move |uri: &hyper::Uri| match uri.path() {
        "/metrics" => Some(Document::new(MEDIA_TYPE, metrics.public_page().into_bytes())),
        "/host.yaml" => Some(Document::new("text/plain; charset=utf-8", Option::clone(&record.get())?.into_bytes())),
        _ => None,
    };
    Ok(billet_wire::serve((Ipv6Addr::UNSPECIFIED, PORT).into(), Duration::from_secs(30), find).await?)
}

impl Sources {
    /// For an operator, through the server.
    pub fn page(&self) -> String {
        let mut page = Page::default();
        page.by("billet_agent_info", "Billet's version.", "version", &[(&self.version, 1.0)]);
        page.by("billet_release_info", "The site's release.", "release", &[(&self.release, 1.0)]);
        page.by(
            "billet_microcode_info",
            "The processor's microcode.",
            "revision",
            &[(&self.health.get().microcode, 1.0)],
        );
        page.0 + &self.public_page()
    }

    /// For anyone who reaches the host, and so without its version.
    pub fn public_page(&self) -> String {
        let (mut page, flag) = (Page::default(), |on: bool| f64::from(u8::from(on)));
        page.by("billet_phase", "How far the host has come.", "phase", &[(status::phase(), 1.0)]);
        page.one("billet_uptime_seconds", "Time since the boot.", uptime().as_secs() as f64);

        let findings = self.findings.get();
        let judged = findings.iter().filter(|finding| finding.verdict != Verdict::Unknown);
        let steps: Vec<_> = judged.map(|finding| (finding.step.name(), flag(finding.verdict == Verdict::Ok))).collect();
        page.by("billet_step_ok", "Whether a step of `billet doctor` passes.", "step", &steps);
        let parts = status::parts();
        let parts: Vec<_> = parts.iter().map(|part| (&*part.name, flag(part.level >= Level::Problem))).collect();
        page.by("billet_part_problem", "Whether a part of the agent reports a problem.", "part", &parts);

        let states = services::states();
        let each = |read: &dyn Fn(&ServiceState) -> f64| states.iter().map(|s| (&*s.name, read(s))).collect::<Vec<_>>();
        page.by("billet_service_up", "Whether it runs.", "service", &each(&|state| flag(state.pid.is_some())));
        page.by("billet_service_restarts_total", "Unasked ends.", "service", &each(&|state| state.restarts.into()));

        if let Some(held) = &self.config.get().enrolment {
            let all = [("client", &held.client)].into_iter().chain(held.serving.as_ref().map(|own| ("serving", own)));
            let ends: Vec<_> = all.map(|(usage, credential)| (usage, credential.issued.not_after as f64)).collect();
            page.by("billet_certificate_expiry_timestamp_seconds", "When kubelet's expires.", "usage", &ends);
        }
        if let Some(space) = storage::space() {
            page.one("billet_data_free_bytes", "Room on DATA.", space.free_bytes as f64);
            page.one("billet_data_size_bytes", "The size of DATA.", space.total_bytes as f64);
        }
        add_health(&mut page, &self.health.get());
        page.process(&files::attribute("/proc/self/stat"));
        page.0
    }
}

fn add_health(page: &mut Page, health: &Health) {
    let heat: Vec<_> = health.temperatures.iter().map(|one| (&*one.sensor, f64::from(one.celsius))).collect();
    page.by("billet_temperature_celsius", "A chip's hottest sensor.", "sensor", &heat);
    let wear: Vec<_> = health.disks.iter().map(|one| (&*one.disk, f64::from(one.percent_used) / 100.0)).collect();
    page.by("billet_disk_wear_ratio", "The share of its rated writes that a disk has had.", "disk", &wear);
    if let Some(errors) = health.memory_errors {
        let counts = [("corrected", errors.corrected as f64), ("uncorrected", errors.uncorrected as f64)];
        page.by("billet_memory_errors_total", "ECC errors.", "kind", &counts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_operator_is_told_the_version_and_nobody_a_message() {
        status::problem("metrics test", "SERIAL-7 at 192.0.2.77");
        let sources = Sources {
            version: "9.8.7-test".into(),
            release: "9.8.7-test".into(),
            config: Input::fixed(EffectiveConfig::default()),
            findings: Input::fixed(Vec::new()),
            health: Input::fixed(Health::default()),
        };
        let public = sources.public_page();
        assert!(public.contains("billet_part_problem{part=\"metrics test\"} 1"), "{public}");
        assert!(["9.8.7-test", "SERIAL-7", "192.0.2.77"].iter().all(|fact| !public.contains(fact)), "{public}");
        assert!(sources.page().contains("billet_agent_info{version=\"9.8.7-test\"} 1"));
    }
}
