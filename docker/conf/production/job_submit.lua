-- Every job of a user needs a time limit, and is told something, as at many sites.
function slurm_job_submit(job, partitions, uid)
    if job.time_limit == slurm.NO_VAL and uid ~= 0 then
        slurm.log_user("every job needs --time")
        return slurm.ERROR
    end
    slurm.log_user("your job is charged to your account")
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
