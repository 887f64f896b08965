//! Resolves a Slurm node's name, which need not be a host name.

use std::net::ToSocketAddrs;

use anyhow::{Context, Result};

use super::job::run_query;

/// A host name or an IP address at which the node `name` is reachable.
#[cfg_attr(not(feature = "libtorch"), expect(dead_code))]
pub fn resolve_node_address(name: &str) -> Result<String> {
    let is_host_name = (name, 0).to_socket_addrs().is_ok();
    select_address(name, is_host_name, &run_query)
}

/// The controller is asked only if necessary, since every rank calls this.
fn select_address(
    name: &str,
    is_host_name: bool,
    run_query: &dyn Fn(&str, &[&str]) -> Option<String>,
) -> Result<String> {
    if is_host_name {
        return Ok(name.into());
    }
    let description = run_query("scontrol", &["show", "node", name]).unwrap_or_default();
    let mut fields = description.split_whitespace();
    let address = fields.find_map(|field| field.strip_prefix("NodeAddr="));
    address.map(Into::into).with_context(|| {
        format!(
            "rank 0's node {name} is not a known host name, and `scontrol show node {name}` gives \
             no NodeAddr: set the environment variable MASTER_ADDR to that node's address"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_name_that_is_no_host_name_is_replaced_by_its_address() {
        let show_node = |program: &str, arguments: &[&str]| {
            assert_eq!(
                (program, arguments),
                ("scontrol", &["show", "node", "n1"][..])
            );
            Some("NodeName=n1 Arch=x86_64\n   NodeAddr=192.0.2.7 NodeHostName=vm\n".into())
        };
        assert_eq!(
            select_address("n1", false, &show_node).unwrap(),
            "192.0.2.7"
        );
        assert_eq!(select_address("n1", true, &show_node).unwrap(), "n1");
        let error = select_address("n1", false, &|_, _| None).unwrap_err();
        assert!(error.to_string().contains("MASTER_ADDR"), "{error}");
    }
}
