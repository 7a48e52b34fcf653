//! The devices, over veth pairs in private network namespaces. Needs iproute2, ethtool and nft.

mod backlog;
mod contract;
mod fragments;
mod packet;
mod wire;
mod xdp;

/// Makes a test of each named function, for the device that `open` in the calling module gives.
macro_rules! tests {
    ($module:ident: $($name:ident),* $(,)?) => {
        $(#[test] fn $name() { crate::$module::$name(open) })*
    };
}

macro_rules! contract_tests {
    () => {
        tests!(contract:
            steered_datagrams_skip_the_kernel_until_unsteered,
            steered_segments_never_reach_the_kernels_tcp_whatever_their_options,
            fragments_and_datagrams_with_options_go_to_the_kernel,
            only_whole_arriving_frames_for_this_host_are_taken,
            each_datagram_goes_one_way_while_its_rule_comes_and_goes,
            the_table_of_flows_fills_and_says_so,
            rules_last_as_long_as_a_copy_of_the_keep_alives,
            sent_batches_arrive_in_order_with_right_checksums,
            a_full_ring_drops_segments_counts_and_recovers,
            health_follows_the_link_and_the_wake_descriptor_stays_quiet,
            errors_name_the_cause,
        );
        tests!(backlog:
            a_burst_waits_in_order_with_its_times_also_after_the_link_was_down,
            a_slow_reader_who_sleeps_misses_nothing,
            what_exceeds_the_backlog_is_counted_and_the_ring_is_used_again,
        );
    };
}

macro_rules! packet_tests {
    () => {
        tests!(packet:
            a_shared_group_reaches_every_device_and_the_kernel,
            a_groups_rule_copies_the_fragments_that_a_ports_rule_misses,
            a_rule_with_a_source_wins_and_devices_keep_to_their_own,
            merged_datagrams_arrive_whole_and_in_order,
            a_bulk_stream_is_seen_whole_in_merged_frames,
            large_sends_are_cut_into_segments_even_if_the_driver_cannot,
            a_slow_qdisc_pushes_back_and_loses_nothing,
            a_datagram_that_a_lowered_mtu_refuses_is_left_to_the_caller,
        );
        tests!(backlog: merged_datagrams_keep_their_segment_sizes);
    };
}

mod packet_with_tcx {
    use shunt_device::Device;
    use shunt_netdev::{Config, OpenError, PacketDevice};

    use crate::wire::{Wire, config};

    fn open(config: &Config) -> Result<Box<dyn Device>, OpenError> {
        Ok(Box::new(PacketDevice::open(config)?))
    }

    contract_tests!();
    packet_tests!();
    tests!(fragments: a_datagrams_fragments_all_go_the_way_of_the_first_to_arrive);

    #[test]
    fn an_interface_takes_63_devices() {
        let _wire = Wire::new();
        let small = Config { receive_slots: 1, max_flows: 1, ..config() };
        // In threads, because the kernel sleeps through most of an opening and a closing.
        std::thread::scope(|scope| {
            let opening: Vec<_> =
                (0..64).map(|_| scope.spawn(|| PacketDevice::open(&small))).collect();
            let results: Vec<_> = opening.into_iter().map(|it| it.join().unwrap()).collect();
            let errors: Vec<_> = results.iter().filter_map(|it| it.as_ref().err()).collect();
            assert_eq!(errors, [&OpenError::TooManyPrograms]);
            results.into_iter().for_each(|device| _ = scope.spawn(|| drop(device)));
        });
    }
}

mod packet_with_nftables {
    use shunt_device::Device;
    use shunt_netdev::{Config, OpenError, PacketDevice};

    use shunt_netns::{shell, wait_until};

    use crate::wire::{Wire, config};

    fn open(config: &Config) -> Result<Box<dyn Device>, OpenError> {
        Ok(Box::new(PacketDevice::open(&Config { use_tcx: false, ..*config })?))
    }

    contract_tests!();
    packet_tests!();

    #[test]
    fn the_table_is_listed_until_its_last_holder_is_killed() {
        let _wire = Wire::new();
        let device = open(&config()).unwrap();
        let keep_alive = device.keep_alive_fds()[0].try_clone_to_owned().unwrap();
        let mut holder =
            std::process::Command::new("sleep").arg("60").stdin(keep_alive).spawn().unwrap();
        drop(device);
        let listed = shell("nft flush ruleset; nft list ruleset");

        holder.kill().unwrap();
        holder.wait().unwrap();

        assert!(listed.contains("table netdev shunt-"), "{listed}");
        wait_until("no rule is left", || shell("nft list ruleset").is_empty());
    }
}

/// As before Linux 6.2.
mod packet_without_udp_offload_headers {
    use shunt_device::Device;
    use shunt_netdev::{Config, OpenError, PacketDevice};

    fn open(config: &Config) -> Result<Box<dyn Device>, OpenError> {
        let mut device = PacketDevice::open(&Config { use_udp_offload_headers: false, ..*config })?;
        device.hold_backlog(1);
        Ok(Box::new(device))
    }

    tests!(packet: a_bulk_stream_is_seen_whole_in_merged_frames);
    tests!(backlog:
        merged_datagrams_keep_their_segment_sizes,
        a_slow_reader_who_sleeps_misses_nothing,
        what_exceeds_the_backlog_is_counted_and_the_ring_is_used_again,
    );
}

mod xdp_in_copy_mode {
    use shunt_device::Device;
    use shunt_netdev::{Config, OpenError, XdpDevice};

    fn open(config: &Config) -> Result<Box<dyn Device>, OpenError> {
        Ok(Box::new(XdpDevice::open(config)?))
    }

    contract_tests!();
    tests!(xdp:
        every_queue_is_served,
        a_datagram_does_not_overtake_a_fragmented_one_in_its_batch,
        a_peers_merged_datagrams_arrive_one_by_one,
        shared_and_exclusive_flows_arrive_in_order_with_their_times,
        a_shared_flow_wakes_the_device_again_after_the_link_was_down,
        the_longest_frame_fits_beside_its_stamp,
        where_it_cannot_own_the_queues_it_says_why_and_packet_works,
        a_new_address_fails_the_device,
    );
    tests!(packet: large_sends_are_cut_into_segments_even_if_the_driver_cannot);
    tests!(fragments: a_datagrams_fragments_all_go_the_way_of_the_first_to_arrive);
}

/// As on a zero-copy driver, which a veth is not: with busy polling, and sending through AF_XDP.
mod xdp_driving_the_driver {
    use shunt_device::Device;
    use shunt_netdev::{Config, OpenError, XdpDevice};

    fn open(config: &Config) -> Result<Box<dyn Device>, OpenError> {
        Ok(Box::new(XdpDevice::open(&Config { always_drive: true, ..*config })?))
    }

    contract_tests!();
    tests!(xdp: every_queue_is_served, finished_sends_are_ahead_of_the_kernels_next);
}
