//! Recognises a Galera node, and refuses the clusters on which a promise could not hold.

use std::collections::HashMap;

use crate::error::{Error, Result};

/// Every node must take a write set that holds a large payload twice, as an update of its row does.
const NEEDED_WRITE_SET_BYTES: u64 = 64 << 20;

/// The server's variables, by their names in lower case.
pub(super) type Variables = HashMap<String, String>;

/// Whether the server is a node of a Galera cluster.
pub(super) fn check(variables: &Variables, is_mariadb: bool) -> Result<bool> {
    let value = |name: &str| variables.get(name).map_or("", String::as_str);
    let number = |name| value(name).parse::<u64>().unwrap_or(0);
    let has_option = |name| {
        let mut options = value("wsrep_provider_options").split(';').filter_map(|it| it.split_once('='));
        options.any(|(option, value)| {
            option.trim() == name && !["false", "no", "off", "0"].contains(&value.trim())
        })
    };
    let is_galera = value("wsrep_on") == "ON";
    let reason = match () {
        () if value("group_replication_single_primary_mode") == "OFF"
            && !value("group_replication_group_name").is_empty() =>
        {
            "it is in a replication group with several primaries, between which row locks do not hold; \
             use single-primary mode"
        }
        () if !is_galera => return Ok(false),
        () if !is_mariadb => "it is a Galera node, and fusee supports Galera on MariaDB alone",
        () if has_option("pc.ignore_sb") || has_option("pc.ignore_quorum") => {
            "with pc.ignore_sb or pc.ignore_quorum, both halves of a split cluster would run the same jobs; turn them off"
        }
        () if value("wsrep_osu_method") == "RSU" => {
            "with wsrep_OSU_method = RSU, the other nodes would not get the tables; set it to TOI"
        }
        () if number("wsrep_max_ws_rows") > 0 || number("wsrep_max_ws_size") < NEEDED_WRITE_SET_BYTES => {
            "its limit on write sets could refuse a batch of jobs for ever; \
             set wsrep_max_ws_rows to 0, and wsrep_max_ws_size to 64M or more"
        }
        () => return Ok(true),
    };
    Err(Error::Incompatible(format!("the server cannot keep fusee's promises: {reason}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unsafe_cluster_is_refused_with_its_reason() {
        let check = |more: &[(&str, &str)], is_mariadb| {
            let usual = [
                ("wsrep_on", "ON"),
                ("wsrep_max_ws_size", "2147483647"),
                ("wsrep_provider_options", "pc.ignore_quorum = false; pc.ignore_sb = false; "),
            ];
            let variables = usual.iter().chain(more).map(|&(name, value)| (name.into(), value.into()));
            check(&variables.collect(), is_mariadb).map_err(|error| error.to_string())
        };
        assert_eq!([check(&[], true), check(&[("wsrep_on", "OFF")], true)], [Ok(true), Ok(false)]);
        assert!(check(&[], false).unwrap_err().contains("MariaDB alone"));
        let group = [("group_replication_group_name", "a"), ("group_replication_single_primary_mode", "OFF")];
        assert!(check(&group, false).unwrap_err().contains("several primaries"));
        for (name, value, reason) in [
            ("wsrep_provider_options", "pc.ignore_quorum = true", "split cluster"),
            ("wsrep_osu_method", "RSU", "TOI"),
            ("wsrep_max_ws_rows", "1000", "write sets"),
            ("wsrep_max_ws_size", "1048576", "write sets"),
        ] {
            assert!(check(&[(name, value)], true).unwrap_err().contains(reason));
        }
    }
}
