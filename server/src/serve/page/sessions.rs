//! Who is signed in. Sessions are in the memory of one replica.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::identity::PublicKey;
use data_encoding::HEXLOWER;
use subtle::ConstantTimeEq;

use crate::client::Cluster;
use crate::client::key::random_seed;
use crate::rules::limits::Rate;

pub const LIFETIME: Duration = Duration::from_secs(3600);
const MAX_SESSIONS: usize = 128;
const MAX_OUTCOMES: usize = 16;
const MAX_DRAFTS: usize = 64;
const MAX_DRAFT_FIELD: usize = 256;

/// What a form has done, or why it was refused.
pub type Outcome = Result<String, String>;

/// What was typed into a card that was then refused.
#[derive(Clone)]
pub struct Draft {
    pub name: String,
    pub group: String,
}

pub struct Session {
    pub id: String,
    /// Each form carries it.
    pub nonce: String,
    pub user: String,
    /// As that user.
    pub cluster: Cluster,
    /// Each is shown once.
    outcomes: RefCell<VecDeque<Outcome>>,
    /// With the key of the card's machine, the oldest first.
    drafts: RefCell<VecDeque<(PublicKey, Draft)>>,
    begun: Instant,
}

pub struct Sessions {
    /// The oldest first.
    open: Vec<Rc<Session>>,
    /// Each try costs a request to the API server.
    pub tries: Rate,
}

fn is_equal(a: &str, b: &str) -> bool {
    a.as_bytes().ct_eq(b.as_bytes()).into()
}

impl Draft {
    pub fn new(name: &str, group: &str) -> Self {
        let cut = |text: &str| text.chars().take(MAX_DRAFT_FIELD).collect();
        Self { name: cut(name), group: cut(group) }
    }
}

/// Appends, and drops the oldest to stay within `limit`.
fn push_bounded<T>(queue: &RefCell<VecDeque<T>>, item: T, limit: usize) {
    let mut queue = queue.borrow_mut();
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Session {
    pub fn issued(&self, nonce: &str) -> bool {
        is_equal(nonce, &self.nonce)
    }

    pub fn tell(&self, outcome: Outcome) {
        push_bounded(&self.outcomes, outcome, MAX_OUTCOMES);
    }

    pub fn take_outcomes(&self) -> Vec<Outcome> {
        self.outcomes.take().into()
    }

    pub fn draft(&self, key: PublicKey) -> Option<Draft> {
        self.drafts.borrow().iter().find(|(own, _)| *own == key).map(|(_, draft)| draft.clone())
    }

    pub fn keep_draft(&self, key: PublicKey, draft: Draft) {
        self.forget_draft(key);
        push_bounded(&self.drafts, (key, draft), MAX_DRAFTS);
    }

    pub fn forget_draft(&self, key: PublicKey) {
        self.drafts.borrow_mut().retain(|(own, _)| *own != key);
    }
}

impl Default for Sessions {
    fn default() -> Self {
        Self { open: Vec::new(), tries: Rate::new(Duration::from_millis(200), 20) }
    }
}

impl Sessions {
    /// Returns its id. It ends the browser's `earlier` session, whose forms stay good if the user is the same.
    pub fn begin(&mut self, user: String, cluster: Cluster, earlier: Option<&Session>) -> Result<String> {
        let id = HEXLOWER.encode(&random_seed()?);
        let (nonce, drafts) = match earlier {
            Some(earlier) if earlier.user == user => (earlier.nonce.clone(), earlier.drafts.clone()),
            _ => (HEXLOWER.encode(&random_seed()?), RefCell::default()),
        };
        self.end(earlier, &nonce);
        self.open.drain(..self.open.len().saturating_sub(MAX_SESSIONS - 1));
        let outcomes = RefCell::default();
        self.open
            .push(Session { id: id.clone(), nonce, user, cluster, outcomes, drafts, begun: Instant::now() }.into());
        Ok(id)
    }

    pub fn find(&mut self, id: &str) -> Option<Rc<Session>> {
        self.open.retain(|session| session.begun.elapsed() < LIFETIME);
        self.open.iter().find(|session| is_equal(&session.id, id)).cloned()
    }

    /// Ends the browser's `current` session, and the one that issued `nonce` if that is another.
    pub fn end(&mut self, current: Option<&Session>, nonce: &str) {
        self.open.retain(|session| !session.issued(nonce) && current.is_none_or(|current| current.id != session.id));
    }
}
