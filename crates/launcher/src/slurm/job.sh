# Prints the step of the run's latest checkpoint, or 0.
find_latest_step() {
    local directory latest_step=0
    for directory in "$run_directory"/step-*; do
        if [[ $directory =~ /step-([0-9]+)$ ]] && ((10#${BASH_REMATCH[1]} > latest_step)); then
            latest_step=$((10#${BASH_REMATCH[1]}))
        fi
    done
    echo "$latest_step"
}

# The output changes when the run trains, or completes or skips a validation.
get_progress() {
    local step
    step=$(find_latest_step)
    echo "$step" "$(grep -hs '^    "validated": [0-9]' "$run_directory/step-$(printf %08d "$step")/state.json")"
}

# get_field NAME TEXT: the value of NAME in TEXT, which is the output of `scontrol show`.
get_field() {
    [[ $2 =~ (^|[[:space:]])$1\ *=\ *([^[:space:]]*) ]] && echo "${BASH_REMATCH[2]}"
}

# Prints the PreemptMode that applies to this job: that of its QOS or partition, or the cluster's.
get_preempt_mode() {
    local cluster mode
    cluster=$(scontrol show config)
    if [[ $(get_field PreemptType "$cluster") == preempt/qos ]]; then
        mode=$(sacctmgr --noheader --parsable2 show qos "$(get_field QOS "$job")" format=PreemptMode)
    else
        mode=$(get_field PreemptMode "$(scontrol show partition "$(get_field Partition "$job")")")
    fi
    [[ ${mode^^} == *CANCEL* || ${mode^^} == *REQUEUE* ]] || mode=$(get_field PreemptMode "$cluster")
    echo "${mode^^}"
}

# BatchFlag counts the failed launches of a job ID, from 1. Slurm holds the job when it exceeds
# MaxBatchRequeue, however long ago the others were.
is_at_failure_limit() {
    local count limit
    count=$(get_field BatchFlag "$job")
    ((count > 1)) || return
    limit=$(get_field MaxBatchRequeue "$(scontrol show config)")
    ((count >= ${limit:-5}))
}

# Continues the run under a new job ID, which has no failed launches.
submit_new_job() {
    env -u SLURM_RESTART_COUNT sbatch --time="$(get_field TimeLimit "$job")" \
        ${SLURM_JOB_PARTITION:+"--partition=$SLURM_JOB_PARTITION"} \
        ${SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"} ${SLURM_JOB_QOS:+"--qos=$SLURM_JOB_QOS"} \
        ${SLURM_ARRAY_TASK_ID:+"--array=$SLURM_ARRAY_TASK_ID"} "$0"
}

# Slurm 24.05 to 25.11 would requeue a job at its end if it was ever preempted.
exit_without_requeue() {
    if ((is_preempted || ${SLURM_RESTART_COUNT:-0} > 0)); then
        scontrol update JobId="$job_id" Requeue=0
    fi
    exit "$1"
}

requeue_and_exit() {
    if is_at_failure_limit && submit_new_job; then
        echo "baton: Slurm would hold this job after one more failed launch, so the new job continues the run"
        exit_without_requeue 75
    fi
    scontrol requeue "$job_id" && exit 0
    echo "baton: cannot requeue; submit this script again to resume"
    exit 1
}

# A job that was submitted from an interactive shell inherits the requests of that shell's job.
[[ ${SLURM_PTY_PORT:-} ]] && unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}"

job_id=$SLURM_JOB_ID
[[ ${SLURM_ARRAY_JOB_ID:-} ]] && job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
initial_step=$(find_latest_step)
initial_progress=$(get_progress)
echo "baton: job $job_id, launch $((${SLURM_RESTART_COUNT:-0} + 1)), from step $initial_step"

# TERM is never forwarded: srun would kill the ranks before they have saved.
is_terminated=0
trap 'is_terminated=1 is_waiting=1' TERM
trap 'kill -USR1 "$!"; is_waiting=1' USR1
# A trap runs only while the shell waits for a background command, and it interrupts that wait.
"${train_command[@]}" &
is_waiting=1
while ((is_waiting)); do
    is_waiting=0
    wait "$!"
    exit_code=$?
done
final_step=$(find_latest_step)

# During a preemption's GraceTime only the ranks get SIGTERM, so the script has to ask.
job=$(scontrol show job "$job_id")
is_preempted=0
[[ $(get_field PreemptTime "$job") == *[0-9]* ]] && is_preempted=1

if ((exit_code == 0)); then
    echo "baton: the run is finished"
elif ((is_terminated)); then
    # Slurm itself requeues a preempted job, and a canceled one must stay canceled.
    echo "baton: Slurm terminated the job; the latest checkpoint is at step $final_step"
    exit "$exit_code"
elif ((is_preempted)) && [[ $(get_preempt_mode) == *CANCEL* ]]; then
    echo "baton: preempted at step $final_step, and PreemptMode is CANCEL; submit this script again to resume"
elif ((is_preempted)); then
    echo "baton: preempted at step $final_step; requeueing"
    requeue_and_exit
elif ((exit_code != 75)); then
    echo "baton: the run failed with exit code $exit_code; not requeueing"
    if ((exit_code == 137)); then
        echo "baton: SIGKILL usually means that the job ran out of host memory: raise --mem, or halve TRAIN.BATCH_SIZE and double TRAIN.ACCUMULATE"
    fi
elif [[ $(get_progress) == "$initial_progress" ]]; then
    echo "baton: no progress beyond step $initial_step; not requeueing. Is the time limit too short?"
    exit_code=1
else
    echo "baton: stopped at step $final_step; requeueing"
    requeue_and_exit
fi
exit_without_requeue "$exit_code"
