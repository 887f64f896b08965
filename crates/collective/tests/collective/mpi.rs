//! The MPI transport, with this test program as every rank.

use std::env;
use std::process::Command;

use baton_collective::{Collective, Mpi, conformance};

#[test]
fn conforms() {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        let group = Mpi::join().unwrap();
        conformance::check_contract(&group).unwrap();
        conformance::check_rank_order(&group).unwrap();
        group.finish().unwrap();
        assert!(group.all_gather(&[0]).is_err());
        return println!("conformance passed with world size {}", group.world_size());
    }
    let output = Command::new("mpirun")
        .args(["--allow-run-as-root", "--oversubscribe", "-n", "3"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "mpi::conforms", "--nocapture"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert_eq!(
        stdout
            .matches("conformance passed with world size 3")
            .count(),
        3
    );
}
