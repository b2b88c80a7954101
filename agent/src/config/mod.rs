//! Puts the config of all sources together, and alone publishes the result. It keeps the time of each trial.

pub mod local;
mod observe;
mod store;
#[cfg(test)]
mod tests;
mod trial;

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use billet_api::config::{Config, RemoteConfig};
use billet_api::version::Version;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use self::local::Local;
pub use self::observe::Observer;
use self::store::{ConfigStore, Unfinished};
use crate::model::channel::{Input, Output, Requests};
use crate::model::config::{ConfigEvent, ConfigStatus, EffectiveConfig, REMOTE_CONFIG};
use crate::model::credentials::Enrolment;
use crate::model::state::{LastGood, State, Stored};
use crate::model::{events, status};

/// How closely a trial's deadline is kept while an observation hangs.
const TICK: Duration = Duration::from_secs(1);

/// kOps's node config, translated.
#[derive(Default, Serialize, Deserialize)]
pub struct KopsConfig {
    pub provision: RemoteConfig,
}

impl Stored for KopsConfig {
    const FILE: &str = "kops.json";
}

pub struct Configurator {
    state: State,
    store: RefCell<ConfigStore>,
    /// The site config that was last published, before the server's settings were filled in.
    published: RefCell<Config>,
    enrolment: Input<Option<Enrolment>>,
    events: Requests<ConfigEvent, ()>,
    pub effective: Output<EffectiveConfig>,
    pub status: Output<ConfigStatus>,
}

impl Configurator {
    /// Starts from the local sources, and what STATE has kept of the cluster's.
    pub fn new(
        local: Local,
        kubernetes: Option<Version>,
        state: State,
        enrolment: Input<Option<Enrolment>>,
        events: Requests<ConfigEvent, ()>,
    ) -> Self {
        let store = ConfigStore::new(local, state.recall::<KopsConfig>().provision, state.recall());
        let mut store = store.or_last_good(&state.recall::<LastGood>().provision);
        store.unfinished = state.recall();
        store.kubernetes = kubernetes;
        store.is_joining = Option::as_ref(&enrolment.get()).is_none_or(|held| held.revoked);
        Self {
            effective: Output::new(effective(&store, &enrolment.get())),
            status: Output::new(store.status()),
            published: RefCell::new(store.config().clone()),
            store: RefCell::new(store),
            state,
            enrolment,
            events,
        }
    }

    pub async fn run(&self, observer: &Observer) -> Infallible {
        let take_in = async |event: ConfigEvent| {
            self.take_in(event);
            self.publish(observer);
        };
        tokio::select! {
            never = self.events.serve(take_in) => never,
            never = self.follow_enrolment(observer) => never,
            never = self.judge_trials(observer) => never,
            never = self.expire_trials(observer) => never,
        }
    }

    fn take_in(&self, event: ConfigEvent) {
        let mut store = self.store.borrow_mut();
        match event {
            ConfigEvent::Reached(dialled) => store.reached(dialled),
            ConfigEvent::Offered { config, report } => store.offer(config, report, Instant::now()),
            ConfigEvent::Withheld { cause, report } => store.withheld(cause, report),
            ConfigEvent::FromKops(provision) => {
                self.state.remember(&KopsConfig { provision: provision.clone() });
                store.set_kops(provision);
            }
        }
    }

    async fn follow_enrolment(&self, observer: &Observer) -> Infallible {
        let mut enrolment = self.enrolment.clone();
        loop {
            self.publish(observer);
            enrolment.changed().await;
        }
    }

    async fn judge_trials(&self, observer: &Observer) -> Infallible {
        let mut effective = self.effective.input();
        let mut status = self.status.input();
        let mut kube = observer.kube.clone();
        loop {
            while self.store.borrow().pace().is_none() {
                status.changed().await;
            }
            let config = effective.latest().config.clone();
            kube.mark_seen();
            let seen = observer.observe(&config).await;
            // Another config may have come during the observation.
            if self.effective.get().config == config {
                self.store.borrow_mut().observe(&seen, Instant::now());
                self.publish(observer);
            }
            let pace = self.store.borrow().pace();
            tokio::select! {
                () = effective.changed() => {}
                () = kube.changed() => {}
                () = sleep(pace.unwrap_or_default()) => {}
            }
        }
    }

    /// A config that has cut the host off makes every observation wait for its deadlines.
    async fn expire_trials(&self, observer: &Observer) -> Infallible {
        let status = self.status.input();
        loop {
            status.wait_for(|status| status.needs_calls).await;
            sleep(TICK).await;
            self.store.borrow_mut().expire(Instant::now());
            if self.store.borrow().status() != *status.get() {
                self.publish(observer);
            }
        }
    }

    /// Stores what a reboot may start from, and hands what is in force to the other components.
    fn publish(&self, observer: &Observer) {
        let store = &mut *self.store.borrow_mut();
        let enrolment = self.enrolment.get();
        if observer.own_node().is_some() {
            store.is_joining = false;
        }
        store.take_baseline(|good| observer.baseline(&EffectiveConfig::fill(good, Option::as_ref(&enrolment))));
        if store.has_heard_server() {
            self.save(store);
        }
        let is_new = self.published.replace(store.config().clone()) != *store.config();
        self.effective.set(effective(store, &enrolment));
        self.status.set(store.status());

        let origins = store.origins();
        if is_new && store.has_heard_server() {
            events::normal("ConfigApplied", &format!("the config has changed; its HostConfigs are: {origins}"));
        }
        match (store.awaited(), store.fault()) {
            (Some(awaited), _) => status::waiting(REMOTE_CONFIG, awaited),
            (None, Some(fault)) => status::problem(REMOTE_CONFIG, fault),
            (None, None) => status::note(REMOTE_CONFIG, &origins),
        }
    }

    fn save(&self, store: &ConfigStore) {
        if store.unfinished == Unfinished::default() {
            // A count that stays behind can only cut a later trial of the same config short.
            let _ = self.state.forget::<Unfinished>();
        } else {
            self.state.remember(&store.unfinished);
        }
        self.state.remember(&store.lasting());
    }
}

fn effective(store: &ConfigStore, enrolment: &Option<Enrolment>) -> EffectiveConfig {
    EffectiveConfig {
        config: EffectiveConfig::fill(store.config(), enrolment.as_ref()),
        logins: store.logins(),
        enrolment: enrolment.clone(),
        are_addresses_on_trial: store.are_addresses_on_trial(),
    }
}
