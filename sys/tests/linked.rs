//! With the feature `link`: the checked-in bindings agree with those that `ibverbs-sys` makes from
//! its own, newer, rdma-core, and work with the linked library.

#![cfg(feature = "link")]
#![allow(unsafe_code)]

use std::io::Write;
use std::mem::offset_of;

use {ibverbs_sys as theirs, rucx_sys as ours};

macro_rules! same_layout {
    ($($type:ident { $($($field:ident).+),* })*) => {$(
        assert_eq!(size_of::<ours::$type>(), size_of::<theirs::$type>(), stringify!($type));
        assert_eq!(align_of::<ours::$type>(), align_of::<theirs::$type>(), stringify!($type));
        $(assert_eq!(
            offset_of!(ours::$type, $($field).+),
            offset_of!(theirs::$type, $($field).+),
            stringify!($type.$($field).+),
        );)*
    )*};
}

#[test]
fn layouts_agree_with_ibverbs_sys() {
    same_layout! {
        ibv_context {
            device, async_fd, num_comp_vectors, abi_compat, ops.poll_cq, ops.req_notify_cq,
            ops.post_send, ops.post_recv, ops.post_srq_recv
        }
        ibv_device { node_type, transport_type, name, ibdev_path }
        ibv_device_attr {
            node_guid, max_mr_size, max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd,
            max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap, max_srq, max_srq_wr,
            max_srq_sge, phys_port_cnt
        }
        ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
        ibv_async_event { element.qp, element.port_num, event_type }
        ibv_pd { context, handle }
        ibv_mr { context, pd, addr, length, lkey, rkey }
        ibv_comp_channel { context, fd }
        ibv_cq { context, channel, cqe, async_events_completed }
        ibv_wc { qp_num, src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits }
        ibv_srq { context, pd }
        ibv_srq_init_attr { srq_context, attr.max_wr, attr.max_sge, attr.srq_limit }
        ibv_qp { context, qp_num, state, qp_type }
        ibv_qp_init_attr {
            send_cq, recv_cq, srq, cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge,
            cap.max_recv_sge, cap.max_inline_data, qp_type, sq_sig_all
        }
        ibv_qp_attr {
            qp_state, path_mtu, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags, cap, ah_attr,
            pkey_index, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout,
            retry_cnt, rnr_retry
        }
        ibv_ah { context, pd }
        ibv_ah_attr {
            grh.dgid, grh.flow_label, grh.sgid_index, grh.hop_limit, grh.traffic_class, dlid, sl,
            src_path_bits, static_rate, is_global, port_num
        }
        ibv_sge { addr, length, lkey }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, __bindgen_anon_1.imm_data,
            wr.rdma.remote_addr, wr.rdma.rkey, wr.atomic.remote_addr, wr.atomic.compare_add,
            wr.atomic.swap, wr.atomic.rkey, wr.ud.ah, wr.ud.remote_qpn, wr.ud.remote_qkey
        }
    }
    assert_eq!(
        offset_of!(ours::ibv_wc, __bindgen_anon_1.imm_data),
        offset_of!(theirs::ibv_wc, imm_data)
    );

    // Later releases append to this one, and `ibv_query_port` fills only the part that all share.
    macro_rules! same_port_fields {
        ($($field:ident),*) => {$(assert_eq!(
            offset_of!(ours::ibv_port_attr, $field),
            offset_of!(theirs::ibv_port_attr, $field),
            stringify!($field),
        );)*};
    }
    same_port_fields!(state, active_mtu, gid_tbl_len, max_msg_sz, lid, lmc, active_width);
    same_port_fields!(active_speed, link_layer, flags);
}

#[test]
fn the_linked_library_registers_memory() {
    ours::load().unwrap();
    let mut memory = [0_u8; 64];
    // SAFETY: each pointer is checked before use, and objects go in the reverse of their order.
    unsafe {
        let list = ours::ibv_get_device_list(std::ptr::null_mut());
        if list.is_null() || (*list).is_null() {
            let note = "SKIPPED the_linked_library_registers_memory: no RDMA device; \
                        run it with `cargo xtask vm`\n";
            std::io::stderr().write_all(note.as_bytes()).unwrap();
            return;
        }
        let context = ours::ibv_open_device(*list);
        assert!(!context.is_null());
        let pd = ours::ibv_alloc_pd(context);
        assert!(!pd.is_null());
        let mr = ours::ibv_reg_mr(pd, memory.as_mut_ptr().cast(), memory.len(), 0);
        assert!(!mr.is_null());
        assert_eq!(((*mr).addr, (*mr).length), (memory.as_mut_ptr().cast(), memory.len()));
        assert_eq!(ours::ibv_dereg_mr(mr), 0);
        assert_eq!(ours::ibv_dealloc_pd(pd), 0);
        assert_eq!(ours::ibv_close_device(context), 0);
        ours::ibv_free_device_list(list);
    }
}
