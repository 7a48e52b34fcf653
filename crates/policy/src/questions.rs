//! What a judge asks the kernel about sets and routes, and the answers that it remembers.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::mem;
use std::sync::Arc;

use shunt_netlink::socket::{self, Socket};
use shunt_sys::{Errno, Lock, Result};

use crate::ipset::{Ipset, Member};
use crate::nftables::{Element, SetName};
use crate::routes::{Route, RouteQuestion};
use crate::subscription::open_if_present;

/// The most answers of one kind that are remembered.
const CACHE_LIMIT: usize = 4096;
/// The most answers that are polled. Beyond it, every poll reports a change.
const POLL_LIMIT: usize = 16384;
/// After this many polls, flows are judged again, which sheds the questions of those that ended.
const POLLS_PER_RENEWAL: u32 = 60;

/// Whether something is in a set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    /// Without a key it asks for the catch-all element.
    Element(Arc<SetName>, Option<Vec<u8>>),
    Member(Arc<Ipset>, Member),
}

pub(crate) type Answer = Result<Option<Element>>;

impl Question {
    fn ask(&self, netfilter: &mut Socket) -> Answer {
        match self {
            Self::Element(set, key) => set.element(netfilter, key.as_deref()),
            Self::Member(set, member) => Ok(set.has(netfilter, member)?.then(Element::default)),
        }
    }
}

/// The answers that verdicts rest on, about the sets that change without an announcement. Judges
/// add them, and the reader asks again. So an idle poll costs nothing for a set that no flow
/// reaches, however large. It also avoids listing an ipset, which makes `ipset swap` fail meanwhile.
pub(crate) struct Polled(Lock<Answers>);

#[derive(Default)]
struct Answers {
    given: HashSet<(Question, Answer)>,
    polls: u32,
}

impl Default for Polled {
    fn default() -> Self {
        Self(Lock::new(Answers::default()))
    }
}

impl Polled {
    fn add(&self, question: Question, answer: Answer) {
        let given = &mut self.0.lock().given;
        if given.len() < POLL_LIMIT {
            given.insert((question, answer));
        }
    }

    /// Returns whether flows must be judged again, and in that case starts afresh.
    pub(crate) fn poll(&self, netfilter: &mut Socket) -> bool {
        let Answers { given, polls } = mem::take(&mut *self.0.lock());
        if given.is_empty() {
            return false;
        }
        if polls >= POLLS_PER_RENEWAL
            || given.len() >= POLL_LIMIT
            || given.iter().any(|(question, answer)| question.ask(netfilter) != *answer)
        {
            return true;
        }
        let mut answers = self.0.lock();
        let added = mem::replace(&mut *answers, Answers { given, polls: polls + 1 });
        answers.given.extend(added.given);
        false
    }
}

/// Asks the kernel. None of these requests takes the routing lock.
pub(crate) struct Questions {
    netfilter: Option<Socket>,
    routing: Socket,
    elements: HashMap<Question, Answer>,
    ipsets: HashMap<u16, Result<Arc<Ipset>>>,
    routes: HashMap<RouteQuestion, Result<Route>>,
}

impl Questions {
    pub(crate) fn open() -> Result<Self> {
        let netfilter = open_if_present(socket::NETFILTER)?;
        let (elements, ipsets, routes) = Default::default();
        Ok(Self { netfilter, routing: Socket::open(socket::ROUTE)?, elements, ipsets, routes })
    }

    pub(crate) fn forget(&mut self) {
        (self.elements, self.ipsets, self.routes) = Default::default();
    }

    /// `polled` is given for a set that changes without an announcement.
    pub(crate) fn element(&mut self, question: Question, polled: Option<&Polled>) -> Answer {
        let netfilter = self.netfilter.as_mut().ok_or(Errno::PROTONOSUPPORT)?;
        cached(&mut self.elements, question, |question| {
            let answer = question.ask(netfilter);
            if let Some(polled) = polled {
                polled.add(question.clone(), answer.clone());
            }
            answer
        })
    }

    pub(crate) fn ipset(&mut self, index: u16) -> Result<Arc<Ipset>> {
        let netfilter = self.netfilter.as_mut().ok_or(Errno::PROTONOSUPPORT)?;
        cached(&mut self.ipsets, index, |&index| Ipset::read(netfilter, index).map(Arc::new))
    }

    pub(crate) fn route(&mut self, question: RouteQuestion) -> Result<Route> {
        cached(&mut self.routes, question, |question| question.ask(&mut self.routing))
    }
}

fn cached<K: Hash + Eq, V: Clone>(
    cache: &mut HashMap<K, V>,
    key: K,
    ask: impl FnOnce(&K) -> V,
) -> V {
    if cache.len() >= CACHE_LIMIT {
        cache.clear();
    }
    cache.entry(key).or_insert_with_key(ask).clone()
}
