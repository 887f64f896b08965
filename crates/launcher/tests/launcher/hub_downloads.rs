//! Downloads of `hf://` weights from a mock hub: the cache, revisions, faults, tokens and proxies.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use safetensors::SafeTensors;
use serde_json::{Map, json};

use crate::mock_hub::{FIRST_COMMIT, Fault, MockHub, Request, SECOND_COMMIT};
use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

const WEIGHTS_FILE: &str = "model.safetensors";
const CHECK: &str = "check MODEL.WEIGHTS=hf://timm/mock";
const REPOSITORY_DIRECTORY: &str = "home/hub/models--timm--mock";

fn create_content() -> Vec<u8> {
    (0..50_000u32).flat_map(u32::to_le_bytes).collect()
}

struct Fixture {
    directory: TestDirectory,
    hub: MockHub,
}

impl Fixture {
    /// `check` and `slurm` do not parse weights, so any content serves.
    fn new() -> Self {
        let config = b"{}".to_vec();
        Self {
            directory: TestDirectory::new(),
            hub: MockHub::start([(WEIGHTS_FILE, create_content()), ("config.json", config)]),
        }
    }

    fn with_faults(faults: &[Fault]) -> Self {
        let fixture = Self::new();
        fixture.hub.lock_state().faults.extend(faults);
        fixture
    }

    /// Runs `baton ARGUMENTS` with `variables`, and returns its stderr.
    #[track_caller]
    fn run_command(&self, arguments: &str, variables: &[(&str, &str)], exit_code: i32) -> String {
        let mut command = self.directory.create_baton_command(arguments);
        (self.hub).connect(&mut command, &self.directory.get_path("home"));
        assert_exit_code(exit_code, command.envs(variables.iter().copied()).output())
    }

    fn get_snapshot_path(&self, commit: &str) -> PathBuf {
        (self.directory).get_path(&format!(
            "{REPOSITORY_DIRECTORY}/snapshots/{commit}/{WEIGHTS_FILE}"
        ))
    }

    #[track_caller]
    fn assert_content_is_cached(&self) {
        assert!(fs::read(self.get_snapshot_path(FIRST_COMMIT)).unwrap() == create_content());
    }

    /// The `Range` header of each request to the file server since the last call.
    fn take_ranges(&self) -> Vec<String> {
        let requests = self
            .hub
            .take_requests()
            .into_iter()
            .filter(is_for_file_server);
        (requests.map(|request| request.headers.get("range").cloned().unwrap_or_default()))
            .collect()
    }

    fn clear_cache(&self) {
        fs::remove_dir_all(self.directory.get_path("home/hub")).unwrap();
    }
}

fn is_for_file_server(request: &Request) -> bool {
    request.target.starts_with("/files/")
}

#[test]
fn training_makes_no_request_after_check_or_slurm() {
    let fixture = Fixture::new();
    let source = fixture
        .directory
        .run_training("source", "GENERAL.TOTAL_STEPS=1");
    let weights = source.read_weights(1);
    let files = [(WEIGHTS_FILE.into(), weights.clone())].into();
    fixture.hub.lock_state().commits.insert(FIRST_COMMIT, files);
    for command in ["check", "slurm"] {
        let overrides = format!(
            "MODEL.WEIGHTS=hf://timm/mock GENERAL.TOTAL_STEPS=1 GENERAL.RUN_NAME={command}-run"
        );
        fixture.run_command(&format!("{command} {overrides}"), &[], 0);
        let path = fixture.get_snapshot_path(FIRST_COMMIT);
        assert!(path.is_symlink() && fs::read(&path).unwrap() == weights);
        let get_mode = |path| fs::metadata(path).unwrap().permissions().mode();
        assert_eq!(
            get_mode(path),
            get_mode(fixture.directory.get_path("tiny.yaml"))
        );
        assert_eq!(fixture.take_ranges(), [""]);

        fixture.run_command(&overrides, &[], 0);
        // A run that resumes needs no weights.
        fixture.clear_cache();
        fixture.run_command(&format!("{command} {overrides}"), &[], 0);
        assert!(fixture.hub.take_requests().is_empty());
    }
}

#[test]
fn offline_mode_makes_no_request() {
    let fixture = Fixture::new();
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        let stderr = fixture.run_command(CHECK, &[(variable, "True")], 2);
        assert_contains(&stderr, &[variable, WEIGHTS_FILE, REPOSITORY_DIRECTORY]);
    }
    assert!(fixture.hub.take_requests().is_empty());
    fixture.run_command(CHECK, &[], 0);
    fixture.run_command(CHECK, &[("HF_HUB_OFFLINE", "1")], 0);
}

#[test]
fn cache_variables_have_the_precedence_of_python() {
    let fixture = Fixture::new();
    let home = fixture.directory.get_path("user");
    let mut variables = vec![("HOME", home.to_str().unwrap()), ("HF_HOME", "")];
    for (name, value, expected_directory) in [
        ("XDG_CACHE_HOME", "", "user/.cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "user/hf/hub"),
        ("HUGGINGFACE_HUB_CACHE", "legacy", "legacy"),
        ("HF_HUB_CACHE", "$HOME/models", "user/models"),
    ] {
        variables.push((name, value));
        fixture.run_command(CHECK, &variables, 0);
        let reference = format!("{expected_directory}/models--timm--mock/refs/main");
        assert_eq!(fixture.directory.read_text(&reference), FIRST_COMMIT);
    }
}

#[test]
fn a_revision_selects_a_commit_and_a_cached_branch_keeps_its_commit() {
    let fixture = Fixture::new();
    let mut state = fixture.hub.lock_state();
    (state.commits).insert(SECOND_COMMIT, [(WEIGHTS_FILE.into(), vec![2])].into());
    state.references.insert("refs%2Fpr%2F1", SECOND_COMMIT);
    drop(state);
    for revision in ["refs/pr/1", SECOND_COMMIT] {
        fixture.run_command(&format!("{CHECK}@{revision}"), &[], 0);
        assert_eq!(
            fs::read(fixture.get_snapshot_path(SECOND_COMMIT)).unwrap(),
            [2]
        );
        fixture.clear_cache();
    }

    fixture.run_command(CHECK, &[], 0);
    fixture
        .hub
        .lock_state()
        .references
        .insert("main", SECOND_COMMIT);
    fs::remove_file(fixture.get_snapshot_path(FIRST_COMMIT)).unwrap();
    fixture.run_command(CHECK, &[], 0);
    fixture.assert_content_is_cached();
    assert!(!fixture.get_snapshot_path(SECOND_COMMIT).exists());

    for (suffix, expected) in [
        ("@v9", "RevisionNotFound"),
        ("-typo", "RepoNotFound"),
        ("@../../x", "expected hf://OWNER/NAME"),
    ] {
        assert_contains(
            &fixture.run_command(&format!("{CHECK}{suffix}"), &[], 2),
            &[expected],
        );
    }
}

#[test]
fn a_download_resumes_after_disconnects_and_error_statuses() {
    use Fault::{Disconnect, IgnoreRange, Status};
    let fixture =
        Fixture::with_faults(&[Status(503), Disconnect(100), Status(429), Disconnect(20)]);
    fixture.run_command(CHECK, &[], 0);
    fixture.assert_content_is_cached();
    assert_eq!(
        fixture.take_ranges(),
        ["", "", "bytes=100-", "bytes=100-", "bytes=120-"]
    );

    // Attempts that make progress do not count against the limit.
    let fixture = Fixture::with_faults(&[[Disconnect(7); 9].as_slice(), &[IgnoreRange]].concat());
    fixture.run_command(CHECK, &[], 0);
    fixture.assert_content_is_cached();
}

#[test]
fn a_stalled_download_times_out_and_resumes() {
    let fixture = Fixture::with_faults(&[Fault::Stall(100)]);
    fixture.run_command(CHECK, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")], 0);
    fixture.assert_content_is_cached();
    assert_eq!(fixture.take_ranges().last().unwrap(), "bytes=100-");
}

#[test]
fn the_next_process_resumes_a_failed_download() {
    let faults = [
        [Fault::Disconnect(100)].as_slice(),
        &[Fault::Status(500); 6],
    ]
    .concat();
    let fixture = Fixture::with_faults(&faults);
    let stderr = fixture.run_command(CHECK, &[], 2);
    assert_contains(
        &stderr,
        &["6 attempts failed", "500", "/timm/mock/resolve/main/"],
    );
    fixture.hub.take_requests();
    fixture.run_command(CHECK, &[], 0);
    fixture.assert_content_is_cached();
    assert_eq!(fixture.take_ranges(), ["bytes=100-"]);
}

#[test]
fn corrupt_content_and_login_pages_are_not_cached() {
    let fixture = Fixture::with_faults(&[Fault::FlipBit, Fault::HtmlPage]);
    for expected in ["its checksum is", "an HTML page"] {
        assert_contains(
            &fixture.run_command(CHECK, &[], 2),
            &[expected, WEIGHTS_FILE],
        );
    }
    fixture.hub.lock_state().is_captive_portal = true;
    assert_contains(&fixture.run_command(CHECK, &[], 2), &["proxy's page"]);
    assert!(!fixture.get_snapshot_path(FIRST_COMMIT).exists());
    fixture.hub.lock_state().is_captive_portal = false;
    fixture.run_command(CHECK, &[], 0);
    fixture.assert_content_is_cached();
}

#[test]
fn concurrent_processes_download_once() {
    let fixture = Fixture::new();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| fixture.run_command(CHECK, &[], 0));
        }
    });
    fixture.assert_content_is_cached();
    assert_eq!(fixture.take_ranges(), [""]);
}

#[test]
fn the_token_follows_redirects_on_the_hub_only() {
    let fixture = Fixture::new();
    fixture.hub.lock_state().required_token = Some("secret");
    let arguments = "check MODEL.WEIGHTS=hf://timm/renamed";
    assert_contains(
        &fixture.run_command(arguments, &[], 2),
        &["401", "HF_TOKEN"],
    );
    fixture.hub.take_requests();
    fs::create_dir_all(fixture.directory.get_path("home")).unwrap();
    for (token_file, variable) in [
        ("unused", ("HF_TOKEN", "secret")),
        ("token-file", ("HF_TOKEN_PATH", "token-file")),
        ("home/token", ("HF_TOKEN", "")),
    ] {
        fs::write(fixture.directory.get_path(token_file), "secret\n").unwrap();
        fixture.run_command(arguments, &[variable], 0);
        for request in fixture.hub.take_requests() {
            let has_token = request.headers.contains_key("authorization");
            assert_eq!(has_token, !is_for_file_server(&request), "{request:?}");
        }
        fixture.clear_cache();
    }
}

#[test]
fn the_proxy_of_the_scheme_precedes_all_proxy() {
    let (fixture, unused_proxy) = (Fixture::new(), MockHub::start([("empty", Vec::new())]));
    let proxy_url = format!("http://user:pass@127.0.0.1:{}", fixture.hub.port);
    let unused_url = format!("http://127.0.0.1:{}", unused_proxy.port);
    let is_proxied = |request: &Request| request.headers.contains_key("proxy-authorization");
    for (excluded_hosts, expected) in [("", true), ("127.0.0.1, localhost", false)] {
        let variables = [
            ("HTTP_PROXY", proxy_url.as_str()),
            ("HTTPS_PROXY", &unused_url),
            ("ALL_PROXY", &unused_url),
            ("no_proxy", excluded_hosts),
        ];
        fixture.run_command(CHECK, &variables, 0);
        fixture.assert_content_is_cached();
        assert_eq!(fixture.hub.take_requests().iter().any(is_proxied), expected);
        fixture.clear_cache();
    }
    assert!(unused_proxy.take_requests().is_empty());
}

#[test]
fn sharded_weights_load_as_a_single_file_does() {
    let fixture = Fixture::new();
    let source = fixture
        .directory
        .run_training("source", "GENERAL.TOTAL_STEPS=1");
    let weights = source.read_weights(1);
    let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    let (mut files, mut weight_map) = (Vec::new(), Map::new());
    for (index, shard) in tensors.chunks(tensors.len().div_ceil(3)).enumerate() {
        let file_name = format!("model-{index}.safetensors");
        weight_map.extend(
            shard
                .iter()
                .map(|(name, _)| (name.clone(), json!(file_name))),
        );
        files.push((
            file_name,
            safetensors::serialize(shard.to_vec(), None).unwrap(),
        ));
    }
    let index = json!({"weight_map": weight_map}).to_string();
    files.push(("model.safetensors.index.json".into(), index.into()));
    let mut state = fixture.hub.lock_state();
    state
        .commits
        .insert(SECOND_COMMIT, files.into_iter().collect());
    (state.commits).insert(FIRST_COMMIT, [(WEIGHTS_FILE.into(), weights)].into());
    drop(state);

    let run_training = |name: &str, location: &str| {
        let overrides = format!("MODEL.WEIGHTS={location} GENERAL.TOTAL_STEPS=1");
        fixture.run_command(&format!("{overrides} GENERAL.RUN_NAME={name}"), &[], 0);
        fixture.directory.get_run(name).read_weights(1)
    };
    let expected = run_training("single", "hf://timm/mock");
    assert!(expected != source.read_weights(1));
    assert!(run_training("sharded", &format!("hf://timm/mock@{SECOND_COMMIT}")) == expected);
    let snapshot = format!("{REPOSITORY_DIRECTORY}/snapshots/{SECOND_COMMIT}");
    assert!(run_training("directory", &snapshot) == expected);
}
