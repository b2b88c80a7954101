//! The enrolment with paused time, over real TLS. The scenarios have the real server.

mod server;

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use billet_api::config::Config;
use billet_api::enrol::message::Usage;
use billet_api::identity::HostKey;
use billet_api::identity::statement::{Facts, Nic};
use billet_api::ip::Role;
use billet_api::net::node_ip::{Address, Origin};
use billet_sys::boot::{Boot, Start};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use self::server::{LIFETIME, Server};
use super::{CredentialStore, Session, run};
use crate::model::channel::{Input, Output, requests};
use crate::model::clock::now;
use crate::model::config::EffectiveConfig;
use crate::model::credentials::Enrolment;
use crate::model::link::Standing;
use crate::model::network::View;
use crate::model::signer::Signer;
use crate::model::state::State;
use crate::model::volumes::Volumes;

/// Paused time jumps to the next timer even while a packet is on its way, so there must always be one this near.
const TICK: Duration = Duration::from_millis(100);

struct Host {
    session: Session,
    node_ips: Output<Vec<IpAddr>>,
    server: Server,
}

fn online() -> View {
    let mut view = View { nics: vec![Nic { name: "eth0".into(), ..Nic::default() }], ..View::default() };
    view.network.addresses.push(Address {
        net: "192.0.2.5/24".parse().unwrap(),
        link: "eth0".into(),
        role: Role::Uplink,
        origin: Origin::Static,
        carrier: true,
        tentative: false,
        deprecated: false,
        temporary: false,
    });
    view
}

/// Runs the component beside `story`, with neighbours that accept all.
async fn play(state: State, server: Server, story: impl AsyncFnOnce(&Host)) {
    let signer = Signer::new(HostKey::from_seed(&[1; 32]));
    let release = json!({ "version": "0.1.0", "kubernetes": "1.34.3", "rootHash": "", "rootBlocks": 0, "built": 0 });
    let boot = Boot {
        release: serde_json::from_value(release).unwrap(),
        start: Start::Disk("vda".into()),
        slot: String::new(),
        root: String::new(),
        built_in_config: None,
    };
    let config = Config { enrol: server.listen().await, ..Config::default() };
    let ((to_config, config_events), (to_clock, times)) = (requests(), requests());
    let node_ips = Output::new(vec![IpAddr::from([192, 0, 2, 5])]);
    let sign = |nics| Some(signer.sign(&"a".parse().unwrap(), &Facts { nics, ..Facts::default() }).unwrap());
    let (statement, with_ports) = (Output::new(sign(Vec::new())), sign(online().nics));
    let session = Session {
        boot: Arc::new(boot),
        statement: statement.input(),
        signer,
        config: Input::fixed(EffectiveConfig { config, ..EffectiveConfig::default() }),
        config_status: Output::default().input(),
        clock: Output::default().input(),
        network: Input::fixed(online()),
        node_ips: node_ips.input(),
        update_report: Input::fixed(None),
        problem: Input::fixed(None),
        volumes: Input::fixed(Volumes::default()),
        to_config,
        to_clock,
        to_storage: requests().0,
        to_ops: tokio::sync::mpsc::unbounded_channel().0,
        kubelet_holds: Default::default(),
        credentials: CredentialStore::load(state),
        link: Output::default(),
        wanted_release: Output::default(),
        native_outcome: RefCell::default(),
        turn: Default::default(),
    };
    let host = Host { session, node_ips, server };
    let tick = async {
        // As in a boot, the network is up before the statement says so.
        sleep(TICK).await;
        statement.set(with_ports);
        loop {
            sleep(TICK).await;
        }
    };
    tokio::select! {
        failed = run(&host.session) => panic!("{:#}", failed.unwrap_err()),
        never = config_events.serve(async |_| ()) => match never {},
        never = times.serve(async |_| false) => match never {},
        () = tick => {}
        () = story(&host) => {}
    }
}

async fn play_new(server: Server, story: impl AsyncFnOnce(&Host)) {
    let folder = tempfile::tempdir().unwrap();
    play(State::at(folder.path()), server, story).await;
}

impl Host {
    /// The credentials, once both certificates are valid and the serving one is for the node's addresses.
    async fn certified_within(&self, seconds: u64) -> Enrolment {
        let enrolments = self.session.credentials.enrolment.input();
        let is_certified = |held: &Option<Enrolment>| held.as_ref().is_some_and(|held| self.is_certified(held));
        let held = timeout(Duration::from_secs(seconds), enrolments.wait_for(is_certified)).await;
        Option::clone(&held.unwrap_or_else(|_| panic!("no certificates in {seconds} s"))).unwrap()
    }

    fn is_certified(&self, held: &Enrolment) -> bool {
        let serving = held.serving_for(&self.node_ips.get());
        held.client.issued.not_after > now() && serving.is_some_and(|serving| serving.issued.not_after > now())
    }

    fn standing(&self) -> Standing {
        self.session.link.get().standing.clone()
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_asks_for_nothing_before_its_approval_and_learns_of_that_at_once() {
    play_new(Server::default(), async |host| {
        sleep(Duration::from_secs(900)).await;
        assert_eq!((host.standing(), host.server.issued()), (Standing::Pending, vec![]));
        assert!(host.server.announcements() <= 900 / 45, "{}", host.server.announcements());
        host.server.approve();
        host.certified_within(5).await;
        assert_eq!(host.server.issued(), [Usage::Client, Usage::Serving]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn certificates_are_renewed_in_time_and_never_cost_the_programs_a_restart() {
    play_new(Server::approving(), async |host| {
        host.certified_within(5).await;
        let end = Instant::now() + Duration::from_secs(3 * LIFETIME);
        while Instant::now() < end {
            sleep(Duration::from_secs(10)).await;
            let held = host.session.credentials.held().unwrap();
            assert!(host.is_certified(&held) && held.restarts == 0);
        }
        // One of each at the start, and at each half of a lifetime, give or take a call.
        assert!((12..=14).contains(&host.server.issued().len()), "{:?}", host.server.issued());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_new_address_gets_a_new_serving_certificate_and_nothing_else() {
    play_new(Server::approving(), async |host| {
        let before = host.certified_within(5).await;
        host.node_ips.set(vec![IpAddr::from([192, 0, 2, 6])]);
        assert!(host.certified_within(5).await.client == before.client);
        assert_eq!(host.server.issued(), [Usage::Client, Usage::Serving, Usage::Serving]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_outage_past_the_expiry_is_retried_gently_and_for_ever() {
    play_new(Server::approving(), async |host| {
        let before = host.certified_within(5).await;
        host.server.set_failing(true);
        let calls = host.server.announcements();
        sleep(Duration::from_secs(2 * LIFETIME)).await;
        let Standing::Unanswered(cause) = host.standing() else { panic!("{:?}", host.standing()) };
        assert!(cause.contains("the node's certificate has expired"), "{cause}");
        assert!(host.session.credentials.held() == Some(before));
        let calls = host.server.announcements() - calls;
        assert!((2 * LIFETIME / 35..2 * LIFETIME / 20).contains(&calls), "{calls}");

        host.server.set_failing(false);
        // kubelet cannot be left to find the new file by itself, since the old one has failed it.
        assert_eq!(host.certified_within(35).await.restarts, 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_next_agent_goes_on_with_the_stored_credentials() {
    let (folder, server) = (tempfile::tempdir().unwrap(), Server::approving());
    for _ in 0..2 {
        play(State::at(folder.path()), server.clone(), async |host| {
            host.certified_within(5).await;
            sleep(Duration::from_secs(60)).await;
            assert_eq!(host.standing(), Standing::Approved("a".into()));
        })
        .await;
    }
    assert_eq!(server.issued(), [Usage::Client, Usage::Serving]);
}
