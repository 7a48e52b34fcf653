//! Which processes make up one server.

use std::collections::HashMap;

use super::listing::Listing;
use crate::procfs::Stat;

/// Sets each listing's `server`. A process belongs to its parent's server if it was forked and has
/// started no new program, or if both are listed under the same name, as in Node's cluster. The
/// search does not go above `top`.
pub(super) fn assign(listings: &mut [Listing], top: Option<u32>) {
    let names: HashMap<_, _> =
        listings.iter().map(|it| (it.pid, it.process.program.get())).collect();
    let parent_in_server = |pid: u32| {
        let stat = Stat::of(pid).filter(|_| Some(pid) != top)?;
        let is_namesake = names.get(&pid).is_some_and(|it| names.get(&stat.parent) == Some(it));
        (is_namesake || stat.is_fork_of(&Stat::of(stat.parent)?)).then_some(stat.parent)
    };
    let mut servers = HashMap::new();
    for listing in listings {
        // Each process is its own server until more is known, so a reused ID cannot make a loop.
        let (mut line, mut pid) = (Vec::new(), listing.pid);
        while !servers.contains_key(&pid) {
            servers.insert(pid, pid);
            line.push(pid);
            pid = parent_in_server(pid).unwrap_or(pid);
        }
        listing.server = servers[&pid];
        servers.extend(line.into_iter().map(|member| (member, listing.server)));
    }
}
