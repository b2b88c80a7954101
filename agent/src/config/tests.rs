//! The component with paused time. `store/tests.rs` has the decisions.

use billet_api::config::Layer;

use super::trial::{REACH_DEADLINE, SETTLING};
use super::*;
use crate::model::channel::{Requester, requests};
use crate::model::credentials::tests::enrolment;
use crate::probe::access::ApiAccess;

fn observer(configurator: &Configurator) -> Observer {
    Observer {
        api: ApiAccess { config: configurator.effective.input(), node_ips: Input::fixed(Vec::new()) },
        link: Output::default().input(),
        kube: Output::default().input(),
        nodes: Input::fixed(None),
        network: Output::default().input(),
        volumes: Output::default().input(),
    }
}

async fn offer(configurator: &Configurator, to_config: &Requester<ConfigEvent, ()>, body: &str) {
    let layer = Layer { origin: "HostConfig a".into(), text: format!("version = 1\n{body}") };
    let config = RemoteConfig { layers: vec![layer], ..RemoteConfig::default() };
    let report = configurator.status.get().report.clone();
    to_config.ask(ConfigEvent::Offered { config, report }).await.unwrap();
}

#[tokio::test]
async fn what_the_server_sends_is_in_force_at_once_and_outlasts_the_agent() {
    let folder = tempfile::tempdir().unwrap();
    let held = Output::default();
    let start = || {
        let (to_config, events) = requests();
        (Configurator::new(Local::default(), None, State::at(folder.path()), held.input(), events), to_config)
    };
    let (configurator, to_config) = start();
    let observer = observer(&configurator);
    let story = async {
        offer(&configurator, &to_config, "shutdown.grace_seconds = 7").await;
        assert_eq!(configurator.effective.get().config.shutdown.grace_seconds, 7);
        assert!(configurator.status.get().is_unreported);

        // The ranges come in the same value as the credentials, so containerd's NO_PROXY cannot miss them.
        let mut given = enrolment(0, &[]);
        given.cluster.service_cidrs = vec!["10.96.0.0/12".parse().unwrap()];
        held.set(Some(given.clone()));
        let effective = observer.api.config.wait_for(|effective| effective.enrolment.is_some()).await;
        assert_eq!(effective.config.cluster.service_cidrs, given.cluster.service_cidrs);
    };
    tokio::select! {
        never = configurator.run(&observer) => match never {},
        () = story => {}
    }
    assert!(*start().0.effective.get() == *configurator.effective.get());
}

/// The component needs no call from any other to keep the deadline.
#[tokio::test(start_paused = true)]
async fn a_change_that_may_cut_the_host_off_is_undone_by_its_own_timer_unless_the_server_is_reached() {
    for (reached_after, lasts) in [(None, false), (Some(SETTLING / 2), false), (Some(2 * SETTLING), true)] {
        let folder = tempfile::tempdir().unwrap();
        let start = |events| {
            let held = Input::fixed(Some(enrolment(0, &[])));
            Configurator::new(Local::default(), None, State::at(folder.path()), held, events)
        };
        let has_it = |configurator: &Configurator| configurator.effective.get().config.network.dns.is_some();
        let (to_config, events) = requests();
        let configurator = start(events);
        let story = async {
            let began = Instant::now();
            offer(&configurator, &to_config, "network.dns = ['192.0.2.53']").await;
            assert!(has_it(&configurator) && !has_it(&start(requests().1)), "it must not be stored while on trial");
            if let Some(delay) = reached_after {
                sleep(delay).await;
                to_config.ask(ConfigEvent::Reached(Instant::now())).await.unwrap();
            }
            tokio::time::sleep_until(began + REACH_DEADLINE - TICK).await;
            assert!(has_it(&configurator));
            sleep(3 * TICK).await;
            let fault = configurator.status.get().report.fault.clone().unwrap_or_default();
            assert_eq!((has_it(&configurator), fault.contains("did not reach the server")), (lasts, !lasts), "{fault}");
        };
        let observer = observer(&configurator);
        tokio::select! {
            never = configurator.run(&observer) => match never {},
            () = story => {}
        }
    }
}
