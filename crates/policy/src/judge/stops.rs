//! The places at which some path of a packet stops short of passing unchanged.

use crate::rules::{Chain, Table};
use crate::{Objection, ObjectionKind};

/// The most objections that a survey lists.
const SURVEY_LIMIT: usize = 64;

/// A rule, or a chain's policy, with the word for what matters in it.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) table: &'a Table,
    pub(super) chain: &'a Chain,
    pub(super) rule: Option<u64>,
    pub(super) word: &'a str,
}

impl<'a> Place<'a> {
    pub(super) fn saying(self, word: &'a str) -> Self {
        Self { word, ..self }
    }

    fn objection(self, kind: ObjectionKind) -> Objection {
        let Self { table: Table { label, numbering, .. }, word, .. } = self;
        let chain = String::from_utf8_lossy(&self.chain.name);
        let rule = self.rule.map_or("policy".into(), |number| format!("{numbering} {number}"));
        Objection::new(kind, format!("{label} {chain} {rule} ({word})"))
    }
}

#[derive(Clone, Copy)]
enum Culprit<'a> {
    Rule(Place<'a>),
    Other(&'a Objection),
}

#[derive(Clone, Copy)]
struct Stop<'a> {
    kind: ObjectionKind,
    culprit: Culprit<'a>,
    /// For a drop, the rule such as a `limit` that sends only some packets there.
    doubt: Option<Place<'a>>,
}

impl Stop<'_> {
    /// Callers may waive the firewall but not IPsec or NAT, so those must not hide behind it.
    fn weight(&self) -> u8 {
        match self.kind {
            ObjectionKind::Drops => self.doubt.is_some().into(),
            ObjectionKind::Varies => 2,
            ObjectionKind::Translates => 3,
            ObjectionKind::Ipsec => 4,
        }
    }

    fn objection(&self, do_some_pass: bool) -> Objection {
        match (self.culprit, self.kind) {
            (Culprit::Rule(place), ObjectionKind::Drops) if do_some_pass => {
                self.doubt.unwrap_or(place).objection(ObjectionKind::Varies)
            }
            (Culprit::Rule(place), kind) => place.objection(kind),
            (Culprit::Other(objection), _) => objection.clone(),
        }
    }
}

#[derive(Default)]
pub(super) struct Stops<'a> {
    weightiest: Option<Stop<'a>>,
    /// In a survey: all of them, except the drops that spare no packet of a flow.
    listed: Option<Vec<Objection>>,
}

impl<'a> Stops<'a> {
    pub(super) fn for_survey() -> Self {
        Self { weightiest: None, listed: Some(Vec::new()) }
    }

    pub(super) fn add(&mut self, kind: ObjectionKind, place: Place<'a>, doubt: Option<Place<'a>>) {
        self.note(Stop { kind, culprit: Culprit::Rule(place), doubt });
    }

    pub(super) fn add_other(&mut self, objection: &'a Objection) {
        self.note(Stop { kind: objection.kind, culprit: Culprit::Other(objection), doubt: None });
    }

    fn note(&mut self, stop: Stop<'a>) {
        if self.weightiest.is_none_or(|other| other.weight() < stop.weight()) {
            self.weightiest = Some(stop);
        }
        if let Some(listed) = self.listed.as_mut().filter(|listed| listed.len() < SURVEY_LIMIT)
            && stop.weight() > 0
        {
            let objection = stop.objection(true);
            if !listed.contains(&objection) {
                listed.push(objection);
            }
        }
    }

    pub(super) fn objection(&self, do_some_pass: bool) -> Option<Objection> {
        self.weightiest.map(|stop| stop.objection(do_some_pass))
    }

    pub(super) fn into_list(self) -> Vec<Objection> {
        self.listed.unwrap_or_default()
    }
}
