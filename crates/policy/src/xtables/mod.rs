//! The matches and targets of iptables, which iptables-nft and legacy iptables share.

mod conntrack;
mod legacy;
mod matches;
mod table;
mod targets;

pub(crate) use self::legacy::Legacy;
use crate::fields::Fields;
use crate::rules::{Family, Needs};

/// A match or a target, with the C structure that holds its options.
pub(crate) struct Extension<'a> {
    family: Family,
    name: &'a [u8],
    revision: u8,
    info: Fields<'a>,
}

impl<'a> Extension<'a> {
    pub(crate) fn new(family: Family, name: &'a [u8], revision: u8, info: &'a [u8]) -> Self {
        Self { family, name, revision, info: Fields(info) }
    }

    pub(crate) fn needs(&self) -> Needs {
        const TRACKING: &str = "conntrack state connmark connlimit connbytes connlabel helper \
                                CONNMARK CONNSECMARK SYNPROXY";
        Needs {
            tracking: self.translates()
                || TRACKING.split(' ').any(|name| name.as_bytes() == self.name)
                || (self.name == b"CT" && !self.untracks()),
            routes: matches!(self.name, b"addrtype" | b"rpfilter"),
            sets_connection_mark: self.name == b"CONNMARK",
        }
    }

    /// ebtables and arptables have other structures under some of the same names.
    fn is_for_ip(&self) -> bool {
        matches!(self.family, Family::Ipv4 | Family::Ipv6)
    }

    fn word(&self) -> Box<str> {
        String::from_utf8_lossy(self.name).into()
    }
}
