//! Checks that each function of UCX's headers is defined here, with the same signature.
//!
//! `cargo xtask clients exports` checks the symbols of the built library against the headers too.

macro_rules! exports {
    ($($module:ident: [$($name:ident)*])*) => {
        // Two functions fit in one array only if their signatures are the same.
        $($(const _: () = _ = [crate::$module::$name, crate::bindings::$name];)*)*
        const DEFINED: &[&str] = &[$($(stringify!($name)),*),*];
    };
}

exports! {
    active: [
        ucp_am_data_release ucp_am_recv_data_nbx ucp_am_send_nbx ucp_worker_set_am_recv_handler
    ]
    compat: [
        ucp_am_send_nb ucp_atomic_add32 ucp_atomic_add64 ucp_atomic_cswap32 ucp_atomic_cswap64
        ucp_atomic_fadd32 ucp_atomic_fadd64 ucp_atomic_fetch_nb ucp_atomic_post ucp_atomic_swap32
        ucp_atomic_swap64 ucp_disconnect_nb ucp_ep_close_nb ucp_ep_destroy ucp_ep_flush
        ucp_ep_flush_nb ucp_get ucp_get_nb ucp_get_nbi ucp_put ucp_put_nb ucp_put_nbi
        ucp_stream_recv_nb ucp_stream_send_nb ucp_tag_msg_recv_nb ucp_tag_recv_nb ucp_tag_recv_nbr
        ucp_tag_send_nb ucp_tag_send_nbr ucp_tag_send_sync_nb ucp_worker_flush ucp_worker_flush_nb
        ucp_worker_set_am_handler
    ]
    config: [
        ucp_config_modify ucp_config_print ucp_config_read ucp_config_release
    ]
    context: [
        ucp_cleanup ucp_context_print_info ucp_context_query ucp_get_version ucp_get_version_string
        ucp_init_version ucp_lib_query
    ]
    datatype: [
        ucp_dt_create_generic ucp_dt_destroy ucp_dt_query
    ]
    device: [
        ucp_device_counter_init ucp_device_counter_read ucp_device_get_mem_list_length
        ucp_device_local_mem_list_create ucp_device_mem_list_release
        ucp_device_remote_mem_list_create
    ]
    endpoint: [
        ucp_ep_close_nbx ucp_ep_create ucp_ep_evaluate_perf ucp_ep_modify_nb ucp_ep_print_info
        ucp_ep_query
    ]
    key: [
        ucp_ep_rkey_unpack ucp_memh_buffer_release ucp_memh_pack ucp_rkey_buffer_release
        ucp_rkey_compare ucp_rkey_destroy ucp_rkey_pack ucp_rkey_ptr
    ]
    libucs: [
        ucs_status_string
    ]
    listener: [
        ucp_conn_request_query ucp_listener_create ucp_listener_destroy ucp_listener_query
        ucp_listener_reject
    ]
    memory: [
        ucp_mem_advise ucp_mem_map ucp_mem_print_info ucp_mem_query ucp_mem_unmap
    ]
    request: [
        ucp_request_alloc ucp_request_cancel ucp_request_check_status ucp_request_free
        ucp_request_is_completed ucp_request_query ucp_request_release ucp_request_test
        ucp_stream_recv_request_test ucp_tag_recv_request_test
    ]
    rma: [
        ucp_atomic_op_nbx ucp_ep_flush_nbx ucp_get_nbx ucp_put_nbx ucp_worker_fence
        ucp_worker_flush_nbx
    ]
    stream: [
        ucp_stream_data_release ucp_stream_recv_data_nb ucp_stream_recv_nbx ucp_stream_send_nbx
        ucp_stream_worker_poll
    ]
    tag: [
        ucp_tag_msg_recv_nbx ucp_tag_probe_nb ucp_tag_recv_nbx ucp_tag_send_nbx
        ucp_tag_send_sync_nbx
    ]
    wakeup: [
        ucp_worker_arm ucp_worker_get_efd ucp_worker_signal ucp_worker_wait ucp_worker_wait_mem
    ]
    worker: [
        ucp_worker_address_query ucp_worker_create ucp_worker_destroy ucp_worker_get_address
        ucp_worker_print_info ucp_worker_progress ucp_worker_query ucp_worker_release_address
    ]
}

#[test]
fn every_function_of_the_headers_is_defined() {
    let lines = include_str!("../bindings.rs").lines();
    let mut declared: Vec<_> = lines
        .filter_map(|line| Some(line.trim().strip_prefix("pub fn ")?.split_once('(')?.0))
        .collect();
    let mut defined = DEFINED.to_vec();
    declared.sort_unstable();
    defined.sort_unstable();
    assert_eq!(defined, declared);
}
