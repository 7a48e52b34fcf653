//! The judge's verdicts, checked against what the kernel does to real packets.

mod changes;
mod iptables;
mod lab;
mod nftables;
mod others;
