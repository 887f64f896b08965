//! The rendezvous, on loopback.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;

use baton_collective::Rendezvous;

use crate::{LONG_TIMEOUT, SHORT_TIMEOUT, run_on_ranks};

const HOST: &str = "127.0.0.1";

fn create_rendezvous(secret_file: &Path, world_size: usize) -> Rendezvous<'_> {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    Rendezvous {
        host: HOST,
        port: listener.local_addr().unwrap().port(),
        secret_file,
        launch_id: "job 7",
        world_size,
        timeout: LONG_TIMEOUT,
    }
}

#[test]
fn all_ranks_receive_the_bytes_and_the_secret_file_has_mode_600() {
    let directory = tempfile::tempdir().unwrap();
    let secret = directory.path().join("secret");
    let rendezvous = create_rendezvous(&secret, 5);
    run_on_ranks(5, |rank| {
        let mut id = [rank as u8 + 9; 128];
        rendezvous.broadcast(rank, &mut id).unwrap();
        assert_eq!(id, [9; 128]);
    });
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    assert_eq!(
        fs::metadata(&secret).unwrap().permissions().mode() & 0o777,
        0o600
    );

    fs::set_permissions(&secret, Permissions::from_mode(0o644)).unwrap();
    let error = rendezvous.broadcast(0, &mut [0]).unwrap_err();
    assert!(format!("{error:#}").contains("mode 600"));
}

#[test]
fn unauthenticated_clients_receive_no_payload_and_block_no_rank() {
    let directory = tempfile::tempdir().unwrap();
    let (secret, other_secret) = (
        directory.path().join("secret"),
        directory.path().join("other"),
    );
    let rendezvous = create_rendezvous(&secret, 2);
    thread::scope(|scope| {
        scope.spawn(|| rendezvous.broadcast(0, &mut [9; 128]).unwrap());
        let connect_with_retry = || loop {
            match TcpStream::connect((HOST, rendezvous.port)) {
                Ok(stream) => break stream,
                Err(_) => thread::yield_now(),
            }
        };
        let (_idle_client, mut invalid_client) = (connect_with_retry(), connect_with_retry());
        invalid_client.write_all(&[1; 72]).unwrap();
        let received_byte_count = invalid_client.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(received_byte_count, 32);

        let mut id = [0; 128];
        for (secret_file, launch_id) in [(&other_secret, "job 7"), (&secret, "job 8")] {
            let unauthorized = Rendezvous {
                secret_file,
                launch_id,
                timeout: SHORT_TIMEOUT,
                ..rendezvous
            };
            assert!(unauthorized.broadcast(1, &mut id).is_err());
            assert_eq!(id, [0; 128]);
        }
        rendezvous.broadcast(1, &mut id).unwrap();
        assert_eq!(id, [9; 128]);
    });
}

#[test]
fn bytes_from_an_unauthenticated_server_are_rejected() {
    let directory = tempfile::tempdir().unwrap();
    let secret = directory.path().join("secret");
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let rendezvous = Rendezvous {
        port,
        timeout: SHORT_TIMEOUT,
        ..create_rendezvous(&secret, 2)
    };
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(&[1; 32 + 128 + 32]);
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });
    let mut id = [0; 128];
    let error = rendezvous.broadcast(1, &mut id).unwrap_err();
    assert!(error.to_string().contains("not this run's rank 0"));
    assert_eq!(id, [0; 128]);
}

#[test]
fn the_timeout_error_names_the_missing_rank() {
    let directory = tempfile::tempdir().unwrap();
    let secret = directory.path().join("secret");
    let rendezvous = Rendezvous {
        timeout: SHORT_TIMEOUT,
        ..create_rendezvous(&secret, 2)
    };
    let error = rendezvous.broadcast(0, &mut [0]).unwrap_err();
    assert!(error.to_string().starts_with("rank 1 did not connect"));
}
